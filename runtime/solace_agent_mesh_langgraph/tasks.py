"""What transports, the engine and storage say to each other.

A *task* is what a caller knows by id. A *turn* is one message to a task, with its outcome; a task
that asks a question has several. A *thread* is one line of checkpoints.
"""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self, TypedDict
from urllib.parse import quote

from . import clock

MAX_ID_LENGTH = 256
MAX_CALL_DEPTH = 10  # SAM's own limit, past which its agents stay silent

State = Literal["completed", "failed", "canceled", "rejected", "input-required"]
StepKind = Literal["node", "model", "tool"]
StepState = Literal["done", "failed", "paused", "stopped"]


@dataclass(frozen=True)
class File:
    """A file, given by its bytes, by its address, or both."""

    name: str
    mime_type: str = "application/octet-stream"
    content: bytes | None = field(default=None, repr=False)
    uri: str | None = None


@dataclass(frozen=True)
class Content:
    """The parts of one message."""

    text: str = ""
    data: list[Any] = field(default_factory=list)
    files: list[File] = field(default_factory=list)


@dataclass(frozen=True)
class Question:
    """One pending `interrupt()`. `value` is its argument, as JSON."""

    id: str
    value: Any
    schema: dict[str, Any] = field(default_factory=dict)  # of the answer, if it names one


class Pause(TypedDict, total=False):
    """What is needed to check the answers to an outcome's questions. Keys are only added."""

    gates: list[str]  # the ids of the questions whose answer only lets their node act or not
    approved: dict[str, Any]  # what paused nodes have asked before, and had a yes to
    is_repeat: bool  # whether it was asked because the question before it had changed
    notice: str  # the sentence before the questions that says why they are asked again
    user_message: str | None  # which led a calling model to the question


@dataclass(frozen=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    cached_input_tokens: int = 0
    last_input_tokens: int = 0  # of the latest call: how full the model's context is
    max_input_tokens: int = 0  # 0 if it is not known
    problems: tuple[str, ...] = field(default=(), compare=False)  # for the metrics; not stored

    @property
    def tokens(self) -> dict[str, int]:
        kinds = ("input_tokens", "output_tokens", "cached_input_tokens")
        return {kind: getattr(self, kind) for kind in kinds}

    def followed_by(self, later: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + later.input_tokens,
            self.output_tokens + later.output_tokens,
            self.cached_input_tokens + later.cached_input_tokens,
            later.last_input_tokens or self.last_input_tokens,
            later.max_input_tokens or self.max_input_tokens,
            self.problems + later.problems,
        )


@dataclass
class StepRecord:
    """A run of a node, or a call of a model or a tool. Stored as a list: fields are only added."""

    number: int  # from 1, in the order in which the turn's steps began
    kind: StepKind
    name: str
    within: str  # the nodes around it, as in "team/research"
    start: float  # seconds into the attempt
    seconds: float = 0
    state: StepState = "stopped"
    input: str = ""  # an excerpt of a tool's arguments
    output: str = ""  # an excerpt of what it wrote or returned, or of its error
    input_tokens: int = 0
    output_tokens: int = 0


@dataclass(frozen=True)
class Steps:
    """What a turn's graph did. Only for the operator: it holds what guards keep from a caller."""

    kept: list[StepRecord] = field(default_factory=list)  # of a long turn, the first and the last
    traceback: str = ""  # of the error that ended the turn
    # Each call's tool, state and seconds, for the metrics; not stored.
    tool_calls: list[tuple[str, StepState, float]] = field(default_factory=list, compare=False)


@dataclass(frozen=True)
class Outcome:
    """How a turn ended. Stored, so that a repeated request gets the very same reply."""

    state: State
    content: Content
    questions: list[Question] = field(default_factory=list)
    usage: dict[str, Usage] = field(default_factory=dict)  # by model name
    ended_at: float = field(default_factory=clock.now)
    pause: Pause = field(default_factory=Pause)
    steps: Steps = field(default_factory=Steps, repr=False)

    @property
    def asked_at(self) -> float:
        """Names one asking of `questions`. `engine/answers.py` has the rule."""
        return self.ended_at


class WorkflowNode(TypedDict):
    output_name: str  # of the file that takes the node's output
    has_schema: bool


class Route(TypedDict, total=False):
    """How any replica can reach the caller again. It is stored as JSON, so keys are only added."""

    streams: bool  # whether the caller wants the text piece by piece
    trace: dict[str, str]  # W3C trace context
    answers: float  # the `asked_at` of the outcome whose questions the message says it answers
    clock_lag: float  # the most by which the clock behind `sent_at` can be behind ours
    # Over HTTP:
    message_id: str  # as the caller wrote it
    # On the mesh:
    rpc_id: str | int | float | None
    reply_topic: str
    status_topic: str | None
    sam2: bool
    forms: bool  # whether the caller can show a question as a form
    node: WorkflowNode
    graph_user: str  # the id for the graph, where one who signs in over HTTP can have the same
    unattended: bool  # whether a schedule, an event or an evaluation began it, and not a person


@dataclass(frozen=True)
class Identity:
    """What a credential has proved about the user. It is stored, so it holds nothing secret."""

    user_id: str  # as the graph knows the user
    subject: str  # as whoever vouches for the user knows them
    scopes: list[str] = field(default_factory=list)
    roles: list[str] = field(default_factory=list)
    name: str = ""
    email: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)  # from the project's `auth` handlers


@dataclass(frozen=True)
class Request:
    """One message for the agent. Stored whole, so it holds no credentials."""

    task_id: str
    context_id: str
    message_id: str
    user_id: str
    content: Content
    origin: str  # the transport that took it
    metadata: dict[str, Any] = field(default_factory=dict)
    route: Route = field(default_factory=Route)
    # Set on a delegated task: who delegated it, and under which of their tasks.
    delegator: str | None = None
    parent_task_id: str | None = None
    # Set by the engine on a delegated task, which runs on a thread of its own.
    branch: str | None = None
    # Set by the engine on the turn that cancels a paused task.
    withdraws: bool = False
    sent_at: float = field(default_factory=clock.now)
    identity: Identity | None = None  # unless the caller has only claimed to be `user_id`

    @property
    def graph_user_id(self) -> str:
        if self.identity:
            return self.identity.user_id
        return self.route.get("graph_user", self.user_id)

    @cached_property
    def conversation(self) -> str:
        return conversation_key(self.user_id, self.context_id)

    @cached_property
    def thread(self) -> str:
        """Unique within one agent, and printable ASCII."""
        return f"{self.conversation}/{self.branch}" if self.branch else self.conversation

    @cached_property
    def turn_id(self) -> str:
        """The same for every delivery of this message."""
        identity = ascii((self.origin, self.conversation, self.task_id, self.message_id))
        return hashlib.sha256(identity.encode()).hexdigest()[:32]

    def without_message(self) -> Self:
        """For a copy that is kept for long: the memory budget counts only the turn's own."""
        return replace(self, content=Content(), metadata={})


@dataclass(frozen=True)
class TurnRecord:
    """The stored record of a request."""

    request: Request
    outcome: Outcome | None = None
    attempts: int = 0  # 0 until it first runs

    @property
    def state(self) -> str:
        if self.outcome:
            return self.outcome.state
        return "working" if self.attempts else "submitted"

    @property
    def steps(self) -> Steps:
        return self.outcome.steps if self.outcome else Steps()

    @property
    def ends_task(self) -> bool:
        return self.outcome is not None and self.outcome.state != "input-required"


@dataclass(frozen=True)
class Requester:
    """Whoever asks about a task, or cancels it."""

    origin: str | None  # None for an operator
    user_id: str | None  # None for SAM's agents and workflows, which cancel in nobody's name

    def owns(self, request: Request) -> bool:
        return self.origin in (None, request.origin) and self.user_id in (None, request.user_id)


@dataclass(frozen=True)
class CancelOrder:
    """An operator's cancel, which reaches the replicas through storage."""

    task_id: str | None  # None for all of the requester's tasks that run or wait
    requester: Requester


@dataclass(frozen=True)
class PushConfig:
    """Where to post a task's outcomes, and how to log in there."""

    id: str
    url: str = field(repr=False)
    token: str = field(repr=False)
    scheme: str
    credentials: str = field(repr=False)
    version: str  # of A2A, in which its notifications are written


@dataclass(frozen=True)
class PeerContext:
    """The conversation that another agent of the mesh keeps because this one called it."""

    agent: str
    context_id: str


def agent_key(namespace: str, agent_name: str) -> str:
    return f"{key_segment(namespace.strip('/'))}/{key_segment(agent_name)}"


def conversation_key(user_id: str, context_id: str) -> str:
    return f"{key_segment(user_id)}/{key_segment(context_id)}"


def key_segment(text: str) -> str:
    """Any text as one segment of a key, short enough for a database index."""
    segment = quote(text, safe="@", errors="surrogatepass")
    return segment if len(segment) <= 200 else "#" + hashlib.sha256(segment.encode()).hexdigest()
