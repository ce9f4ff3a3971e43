"""An agent, as the engine and the transports see it."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from langgraph.pregel import Pregel

from ..errors import SetupError
from ..settings.agent import ContextSettings
from .project import Project
from .upkeep import Upkeep

if TYPE_CHECKING:
    from ..auth.handlers import AuthHandlers

Graph = Pregel[Any, Any, Any, Any]


@dataclass(frozen=True)
class Agent:
    graph: Graph
    card: dict[str, Any]  # complete, in the A2A 0.3 form that SAM reads
    takes_messages: bool  # whether the graph's input has a `messages` key
    input_key: str | None = None  # the key that takes the user's text
    input_mapper: Callable[[Any], Any] | None = None  # current task -> the graph's input
    output_mapper: Callable[[Any], Any] | None = None  # final state -> the answer
    # What a factory or an adapter holds open. `await resources.aclose()` at shutdown.
    resources: AsyncExitStack = field(default_factory=AsyncExitStack, compare=False, repr=False)
    is_named: bool = True  # False if nothing gave it a name of its own
    project: Project = field(default_factory=Project)  # empty for a graph given as an object
    store_config: dict[str, Any] = field(default_factory=dict)  # "store" in langgraph.json
    required_scopes: tuple[str, ...] = ()  # what the card demands of a user
    auth: "AuthHandlers | None" = None  # "auth" in langgraph.json, if HTTP is served
    context: ContextSettings = field(default_factory=ContextSettings.model_construct, repr=False)
    graph_id: str = ""  # its name in langgraph.json
    output_key: str | None = None  # the key that is the answer
    keep_state: bool = False  # whether a graph with no `messages` keeps its state between requests
    factory: Callable[..., Awaitable[Graph]] | None = None  # `Factory.build`, for each run
    upkeep: Upkeep | None = None  # of what a factory opened at start-up

    @property
    def name(self) -> str:
        return str(self.card["name"])

    def require_name(self) -> None:
        if not self.is_named:
            raise SetupError(
                "With SAM_DATABASE_URL the agent needs a name of its own, or it would share "
                f"conversations with every other that is called {self.name!r} by default. "
                "Give it a card, or use compile(name=...). If it has run with no database, keep "
                "this name in the card, since its conversations are stored under it."
            )
