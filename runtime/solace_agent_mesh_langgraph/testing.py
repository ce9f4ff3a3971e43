"""For an agent's own tests: the real engine in the test's process, and a model with a script.

An `AgentClient` runs the agent on a thread, and each of its `Conversation`s is one user's chat.
"""

import asyncio
import json
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Self

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from .agent.definition import Agent
from .agent.importing import awaited
from .agent.loading import build_agent, load_agent
from .agent.project import read_project
from .app.runtime import Runtime
from .concurrency import LoopThread
from .engine.channel import (
    Delta,
    Event,
    ModelCall,
    ModelResult,
    ReplyChannel,
    Status,
    ToolCall,
    ToolResult,
)
from .engine.service import TaskService
from .engine.turn import ActiveTurn
from .errors import TaskError
from .jsontext import dump, jsonable
from .peers.call import PeerCall, PeerError, Reply
from .protocol.media_types import type_of
from .settings.agent import AgentSettings
from .settings.config import Config
from .settings.environment import read_environment
from .settings.serving import ProcessSettings
from .tasks import Content, File, Outcome, Request, Requester, State

__all__ = [
    "AgentClient",
    "Conversation",
    "File",
    "PeerError",
    "Reply",
    "Response",
    "ScriptedModel",
    "Step",
    "tool_call",
]

ORIGIN = "test"

Peers = Mapping[str, Callable[[str], Any]]
Line = str | AIMessage | Exception | Callable[[list[BaseMessage]], str | AIMessage]


@dataclass
class Step:
    """A call of a model or a tool, as SAM's Activity view shows it."""

    kind: Literal["model", "tool"]
    name: str
    input: Any  # a prompt's last message, or a tool's arguments
    output: Any = None


@dataclass
class Response:
    """All that the user sees of the reply to one message."""

    state: State | Literal["working"] = "working"
    text: str = ""
    streamed: str = ""  # all the text that the user has watched
    data: list[Any] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    questions: list[Any] = field(default_factory=list)  # the value of each open `interrupt()`
    statuses: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)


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
            opened.callback(lambda: self._loop.run(self._stop()))
            self._loop.run(self._start())
            self._opened = opened.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.close()

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.__exit__)

    def chat(self, user: str = "tester") -> "Conversation":
        """A new conversation."""
        return Conversation(self, user)

    def restart(self, graph: object = None) -> None:
        """Stops the agent, and starts it on the same data. A task that was running goes on.

        `graph` is its next version. A folder's modules are not imported again.
        """
        self._loop.run(self._stop())
        self._source = self._source if graph is None else _resolved(graph)
        self._loop.run(self._start())

    # For a conversation.

    def _submit(self, request: Request, recorder: "Recorder") -> None:
        service, self._recorders[request.turn_id] = self._service, recorder
        self._loop.run(service.accept(request))

    def _cancel(self, request: Request) -> Outcome | None:
        service, task = self._service, (request.task_id, Requester(ORIGIN, request.user_id))
        if not self._loop.run(service.cancel(*task)):
            return None
        return self._loop.run(service.wait_for_end(*task))[-1].outcome

    @property
    def _service(self) -> TaskService:
        if self._runtime is None:
            raise RuntimeError("The agent is not running. Write `with AgentClient(...) as agent:`.")
        return self._runtime.served[0].engine.service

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
        # The next version keeps the first one's card, since data is stored under its name.
        self._agent = replace(agent, card=self._agent.card) if self._agent else agent
        runtime = Runtime([self._agent], config, hosted=True)
        [served] = runtime.served
        served.calling_agent.stand_ins = self._peers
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


class Conversation:
    """One user's chat with the agent under test."""

    def __init__(self, client: AgentClient, user: str) -> None:
        self.user, self.id, self._client = user, uuid.uuid4().hex, client
        self._last: tuple[Request, Recorder] | None = None

    def send(self, text: str = "", **message: Any) -> Response:
        """Sends a message, as `start` does, and waits for the reply."""
        self.start(text, **message)
        return self.wait()

    async def asend(self, text: str = "", **message: Any) -> Response:
        """Like `send`, but lets the test's own event loop run meanwhile."""
        self.start(text, **message)
        return await asyncio.to_thread(self._result, self._latest()[1])

    def start(
        self,
        text: str = "",
        *,
        data: Any = None,
        files: Sequence[File | Path | str] = (),
        metadata: dict[str, Any] | None = None,
    ) -> Response:
        """Sends a message and does not wait. The response fills as the agent works."""
        content = Content(text, [] if data is None else [jsonable(data)], [*map(_upload, files)])
        task_id = uuid.uuid4().hex
        request = Request(task_id, self.id, task_id, self.user, content, ORIGIN, metadata or {})
        self._last = request, Recorder()
        self._client._submit(*self._last)
        return self._last[1].response

    def wait(self) -> Response:
        """The reply to the latest message. Raises what the graph has raised."""
        return self._result(self._latest()[1])

    def cancel(self) -> Response:
        """Cancels the latest task, whether it runs or waits for an answer."""
        request, recorder = self._latest()
        was_running = not recorder.ended.done()
        if (outcome := self._client._cancel(request)) is None:
            raise RuntimeError("The task has ended, so there is nothing to cancel.")
        return self.wait() if was_running else Response(outcome.state, outcome.content.text)

    def _latest(self) -> tuple[Request, "Recorder"]:
        if self._last is None:
            raise RuntimeError("Send a message first.")
        return self._last

    def _result(self, recorder: "Recorder") -> Response:
        __tracebackhide__ = True
        try:
            recorder.ended.result(self._client.timeout)
        except TimeoutError:
            raise TimeoutError(
                f"The agent has not replied within {self._client.timeout:g} seconds. "
                "If it needs longer, give AgentClient a timeout."
            ) from None
        if recorder.error and self._client.raise_errors:
            raise recorder.error
        return recorder.response


class ScriptedModel(BaseChatModel):
    """Gives its replies in turn, word by word. `prompts` has the messages of each call so far.

    A reply is text, a `tool_call()`, any `AIMessage`, an exception to raise, or a function that
    makes a reply from the messages. A function that comes last answers all later calls too.
    """

    # As `Any`, since Pydantic would copy a list, and copies of the model have to share these.
    script: Any
    prompts: Any

    def __init__(self, *replies: Line) -> None:
        super().__init__(script=list(replies), prompts=[])  # type: ignore[call-arg]

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Any, **options: Any) -> Self:
        return self

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self._next_reply(messages))])

    def _stream(
        self, messages: list[BaseMessage], *_: Any, **__: Any
    ) -> Iterator[ChatGenerationChunk]:
        reply = self._next_reply(messages)
        content = reply.content
        for piece in re.findall(r"\s*\S+|\s+", content) if isinstance(content, str) else [content]:
            yield ChatGenerationChunk(message=AIMessageChunk(content=piece))
        calls: list[Any] = [
            {"name": call["name"], "args": json.dumps(call["args"]), "id": call["id"], "index": n}
            for n, call in enumerate(reply.tool_calls)
        ]
        rest = reply.model_dump(
            include={"additional_kwargs", "response_metadata", "usage_metadata"}
        )
        yield ChatGenerationChunk(
            message=AIMessageChunk(content="", tool_call_chunks=calls, **rest)
        )

    def _next_reply(self, messages: list[BaseMessage]) -> AIMessage:
        self.prompts.append(messages)
        if not self.script:
            raise AssertionError(
                f"The script has no reply for call {len(self.prompts)} of the model, which ends "
                f"with: {messages[-1].text[:200]!r}"
            )
        stays = len(self.script) == 1 and callable(self.script[0])
        reply = self.script[0] if stays else self.script.pop(0)
        if isinstance(reply, Exception):
            raise reply
        reply = reply(messages) if callable(reply) else reply
        return reply.model_copy() if isinstance(reply, AIMessage) else AIMessage(reply)


def tool_call(name: str, /, **arguments: Any) -> AIMessage:
    """A reply that calls a tool. For structured output, name its class."""
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": uuid.uuid4().hex}])


class Recorder(ReplyChannel):
    """Fills in the response to one message."""

    streams = resumable = True

    def __init__(self) -> None:
        self.response = Response()
        self.ended: Future[None] = Future()
        self.error: BaseException | None = None
        self._tools: dict[str, Step] = {}

    def emit(self, event: Event) -> None:
        response = self.response
        match event:
            case Delta(text):
                response.streamed += text
            case Status(text):
                response.statuses.append(text)
            case ModelCall(model, prompt):
                response.steps.append(Step("model", model, prompt))
            case ModelResult(model, text):
                waiting = (s for s in response.steps if (s.name, s.output) == (model, None))
                next(waiting, Step("model", model, "")).output = text
            case ToolCall(call_id, name, args):
                self._tools[call_id] = Step("tool", name, args)
                response.steps.append(self._tools[call_id])
            case ToolResult(call_id, _, result) if call_id in self._tools:
                self._tools[call_id].output = result

    def note_error(self, error: BaseException) -> None:
        self.error = None if isinstance(error, TaskError) else error

    async def deliver(self, outcome: Outcome, *, repeated: bool) -> None:
        response, content = self.response, outcome.content
        response.state, response.text = outcome.state, content.text
        response.data, response.files = content.data, content.files
        response.questions = [question.value for question in outcome.questions]
        self.ended.set_result(None)


class FakePeers:
    """Answers a graph's calls to other agents with the test's functions."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers

    def listed(self) -> list[dict[str, Any]]:
        return [{"name": name, "display_name": name} for name in self._peers]

    async def send(self, call: PeerCall, turn: ActiveTurn | None) -> Reply:
        if call.target not in self._peers:
            # Fail the test: a graph may catch a `PeerError` and go on.
            raise LookupError(
                f"The graph has called {call.agent!r}. Give AgentClient a stand-in for it: "
                f'peers={{{call.agent!r}: lambda text: "..."}}.'
            )
        text = call.content.text or "\n".join(map(dump, call.content.data))
        given = await awaited(await asyncio.to_thread(self._peers[call.target], text))
        if not isinstance(given, Reply):
            said = (given, []) if isinstance(given, str) else ("", [jsonable(given)])
            given = Reply(call.agent, "completed", *said)
        return replace(given, agent=call.agent, task_id=call.message_id, context_id=call.context_id)

    async def withdraw(self, call: PeerCall, turn: ActiveTurn) -> None:
        """A function keeps no task."""


def _resolved(agent: object) -> object:
    return Path(agent).resolve() if isinstance(agent, str | Path) else agent


def _own_variables(source: object) -> dict[str, str]:
    """The variables that say what a folder's agent is, and not where it is deployed."""
    if not isinstance(source, Path):
        return {}
    found = read_environment(source, read_project(source).env)
    return {name: value for name, value in found.items() if name.startswith("AGENT_")}


def _upload(file: File | Path | str) -> File:
    if isinstance(file, File):
        return file
    return File(Path(file).name, type_of(Path(file).name), Path(file).read_bytes())
