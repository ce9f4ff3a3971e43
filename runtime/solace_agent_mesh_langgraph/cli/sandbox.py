"""`dev`'s child process: the agent, cut off from the real deployment."""

import asyncio
import atexit
import contextlib
import logging
import os
import shutil
import threading
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from ..agent.definition import Agent
from ..agent.importing import user_traceback
from ..agent.project import load_environment
from ..app.process import load, run_to_end
from ..app.runtime import Runtime, ServedAgent
from ..concurrency import new_event_loop
from ..errors import SetupError
from ..graph.compat import CONFIG_KEY_CHECKPOINTER
from ..graph.thread import Threads
from ..jsontext import dump, jsonable
from ..settings.broker import BrokerSettings
from ..settings.config import Config
from ..settings.serving import AuthSettings
from ..settings.storage import FileSettings
from ..storage import make_storages
from ..tasks import Content, Outcome, Request, agent_key
from . import workspace
from .workspace import NOTHING_STORED, Setup

log = logging.getLogger(__name__)

_LEFT_ASIDE = ("SAM_QUEUE_", "SAM_HTTP_", "SAM_PUBLIC_URL")
_FORCED = {
    "SAM_TRANSPORTS": "solace",
    "SAM_QUEUE_TYPE": "temporary",
    "SAM_SHOW_ERROR_DETAILS": "true",
    "SAM_SHUTDOWN_GRACE_SECONDS": "0",
    "SAM_DISCOVERY_INTERVAL_SECONDS": "1",
}


class Sandbox(logging.Handler):
    """Serves the agent, answers the parent's questions, and sends it the log."""

    def __init__(self, setup: Setup, pipe: Connection) -> None:
        super().__init__()
        self.setFormatter(_OwnFrames("%(levelname)s %(message)s"))
        self._setup, self._pipe = setup, pipe
        self._written, self._sending = workspace.track_writes(), threading.RLock()
        self._loop, self._stop = new_event_loop(), asyncio.Event()
        self._served: ServedAgent | None = None

    def run(self) -> NoReturn:
        logging.basicConfig(level=self._setup.log_level, handlers=[self], force=True)
        logging.captureWarnings(True)
        # Close the pipe in a forked worker, or the parent would not see this process end.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._pipe.close)
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            run_to_end(self._loop, self._serve())
        except SetupError as error:
            self._send((error.problems, None))
        except Exception:
            log.exception("The agent has stopped")
        atexit._run_exitfuncs()
        os._exit(0)  # a normal exit would wait for a canceled sync node

    def emit(self, record: logging.LogRecord) -> None:
        self._send(self.format(record))

    def _send(self, message: object) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._pipe.send(message)

    async def _serve(self) -> None:
        agents, config = await self._load()
        await self._end_unfinished(agents, config)
        runtime = Runtime(agents, config)
        await runtime.start()
        self._served = runtime.served[0]
        self._send(((), (agents[0].name, agents[0].card["description"])))
        await self._stop.wait()
        await runtime.stop()

    async def _load(self) -> tuple[list[Agent], Config]:
        """The agent of the chat comes first."""
        setup = self._setup
        load_environment(setup.directory)
        for name in [name for name in os.environ if name.startswith(_LEFT_ASIDE)]:
            del os.environ[name]
        os.environ.update(_FORCED, SAM_NAMESPACE=setup.namespace)
        agents, config = await load(
            setup.directory,
            for_callers=False,
            broker=BrokerSettings.model_validate({"url": setup.broker_url}).properties(),
            storage=setup.storage,
            files=FileSettings.model_construct(),
            auth=AuthSettings.model_construct(),  # no gateway signs for this chat
        )
        first, *others = sorted(agents, key=lambda agent: agent.name != setup.name)
        if setup.name and first.name != setup.name:
            log.warning("To keep the chat, %s stays %s until you leave.", first.name, setup.name)
            first = replace(first, card={**first.card, "name": setup.name})
        # Whoever runs the agent on their own machine has every scope.
        return [replace(agent, required_scopes=()) for agent in (first, *others)], config

    async def _end_unfinished(self, agents: list[Agent], config: Config) -> None:
        """Fails any task that the last process died in, or it would run before the next message."""
        names, setup = [agent.name for agent in agents], self._setup
        for storage in make_storages(config.storage, names, setup.namespace, setup.state_folder):
            await storage.open()
            for request in await storage.abandoned(1000):
                await storage.settle(request, Outcome("failed", Content("The process ended.")))
            await storage.close()

    def _listen(self) -> None:
        """Takes the parent's questions, on a thread: an import or a node can block the loop."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                question, task_id = self._pipe.recv()
                if question == "stop":
                    self._loop.call_soon_threadsafe(self._stop.set)
                elif question == "written":
                    self._send(((), self._written.copy()))
                else:
                    asyncio.run_coroutine_threadsafe(self._send_state(task_id), self._loop)
        shutil.rmtree(self._setup.state_folder, ignore_errors=True)  # the parent was killed
        os._exit(1)

    async def _send_state(self, task_id: str) -> None:
        assert self._served
        try:
            text = NOTHING_STORED
            if turns := await self._served.storage.turns(task_id):
                text = await _state(self._served, self._setup.namespace, turns[-1].request)
            self._send(((), text))
        except Exception as error:  # such as stored values that an edited graph refuses
            self._send(([f"Cannot read the state: {error!r}"], None))


async def _state(served: ServedAgent, namespace: str, request: Request) -> str:
    graph = served.agent.graph
    threads = Threads(graph, served.storage, agent_key(namespace, served.agent.name))
    saver = threads.reader(request.conversation)
    state = await graph.aget_state(
        {"configurable": {"thread_id": request.context_id, CONFIG_KEY_CHECKPOINTER: saver}}
    )
    waiting = f"\nNext: {', '.join(state.next)}" if state.next else ""
    return dump(jsonable(state.values), indent=2) + waiting


class _OwnFrames(logging.Formatter):
    """Shows only the frames of the user's code in a traceback."""

    def formatException(self, ei: Any) -> str:
        if not (report := user_traceback(ei[1])).stack:  # the error is not the user's
            return super().formatException(ei)
        return "".join(report.format()).rstrip()
