"""Runs an agent on the real engine, on a thread of the test's process."""

import asyncio
from collections.abc import Coroutine, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, TypeVar

from ..agent import Agent, build_agent, load_agent
from ..agent.project import read_project
from ..app.runtime import Runtime
from ..concurrency import LoopThread
from ..engine.service import TaskService
from ..settings.agent import AgentSettings
from ..settings.config import Config
from ..settings.environment import read_environment
from ..settings.serving import ProcessSettings
from ..tasks import Outcome, Request, Requester
from .conversation import ORIGIN, Conversation, Recorder
from .peers import FakePeers, Peers

T = TypeVar("T")


class AgentClient:
    """Use it in a `with` or an `async with` block. It needs no broker, port or database.

    Args:
        agent: The agent's folder, or a graph.
        peers: For each agent that the graph calls, a function from its message to its answer.
        settings: Variables, such as `{"AGENT_FILES": "reference"}`. Of those in the environment and
            in a folder's `.env`, only the `AGENT_...` ones count.
        raise_errors: Whether a graph's exception is raised in the test, or just fails its task.
        timeout: How many seconds to wait for a reply.
    """

    def __init__(
        self,
        agent: object = ".",
        *,
        peers: Peers | None = None,
        settings: Mapping[str, object] | None = None,
        raise_errors: bool = True,
        timeout: float = 60,
    ) -> None:
        self.raise_errors, self.timeout = raise_errors, timeout
        self._source, self._peers = _resolved(agent), FakePeers(peers or {})
        self._variables = _own_variables(self._source) | {
            name: str(value) for name, value in (settings or {}).items()
        }
        self._recorders: dict[str, Recorder] = {}  # by turn
        self._agent: Agent | None = None
        self._runtime: Runtime | None = None

    def __enter__(self) -> Self:
        with ExitStack() as opened:
            self._folder = opened.enter_context(TemporaryDirectory(prefix="sam-langgraph-"))
            self._loop = opened.enter_context(LoopThread())
            opened.callback(lambda: self._run(self._stop()))
            self._run(self._start())
            self._opened = opened.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.close()

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.__exit__)

    def chat(self, user: str = "tester") -> Conversation:
        """A new conversation."""
        return Conversation(self, user)

    def restart(self, graph: object = None) -> None:
        """Stops the agent, and starts it on the same data. A task that was running goes on.

        `graph` is its next version. A folder's modules are not imported again.
        """
        self._run(self._stop())
        self._source = self._source if graph is None else _resolved(graph)
        self._run(self._start())

    # For a conversation.

    def submit(self, request: Request, recorder: Recorder) -> None:
        service, self._recorders[request.turn_id] = self._service, recorder
        self._run(service.accept(request))

    def cancel(self, request: Request) -> Outcome | None:
        service, task = self._service, (request.task_id, Requester(ORIGIN, request.user_id))
        if not self._run(service.cancel(*task)):
            return None
        return self._run(service.wait_for_end(*task))[-1].outcome

    @property
    def _service(self) -> TaskService:
        if self._runtime is None:
            raise RuntimeError("The agent is not running. Write `with AgentClient(...) as agent:`.")
        return self._runtime.served[0].engine.service

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return self._loop.start(work).result()

    # On the agent's loop.

    async def _start(self) -> None:
        variables = self._variables | {
            "AGENT_STATE_DIR": self._folder,
            "SAM_SHOW_ERROR_DETAILS": self._variables.get("SAM_SHOW_ERROR_DETAILS", "true"),
            "SAM_ALLOW_UNENCRYPTED": "true",
        }
        process = ProcessSettings.model_construct(transports=frozenset(), shutdown_grace=0)
        config = Config.from_env(variables, process=process)
        agent = await self._load(config)
        # Data is stored under the agent's name, which the next version keeps.
        self._agent = replace(agent, card=self._agent.card) if self._agent else agent
        runtime = Runtime([self._agent], config, hosted=True)
        [served] = runtime.served
        served.services.stand_ins = self._peers
        served.engine.add_origin(ORIGIN, lambda sent: self._recorders.get(sent.turn_id, Recorder()))
        await runtime.start()
        self._runtime = runtime

    async def _load(self, config: Config) -> Agent:
        settings, namespace = AgentSettings.from_env(self._variables), config.mesh.namespace
        if isinstance(self._source, Path):
            in_folder = settings.model_copy(update={"directory": self._source})
            return await load_agent(in_folder, namespace, config.context)
        keys = settings.model_dump(include={"input_key", "output_key", "keep_state"})
        card = {"name": "Agent", "description": "An agent under test."}
        return await build_agent(self._source, card, namespace, config.context, **keys)

    async def _stop(self) -> None:
        runtime, self._runtime = self._runtime, None
        if runtime:
            await runtime.stop()


def _resolved(agent: object) -> object:
    return Path(agent).resolve() if isinstance(agent, str | Path) else agent


def _own_variables(source: object) -> dict[str, str]:
    """Those that say what the agent in a folder is, and not where it is deployed."""
    if not isinstance(source, Path):
        return {}
    found = read_environment(source, read_project(source).env)
    return {name: value for name, value in found.items() if name.startswith("AGENT_")}
