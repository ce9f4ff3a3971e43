"""An agent, as the engine and the transports see it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from langgraph.pregel import Pregel

Graph = Pregel[Any, Any, Any, Any]


@dataclass(frozen=True)
class Agent:
    graph: Graph
    card: dict[str, Any]  # complete, in the A2A 0.3 form that SAM reads
    takes_messages: bool  # whether the graph's input has a `messages` key
    input_key: str | None = None  # the key that takes the user's text
    input_mapper: Callable[[Any], Any] | None = None  # current task -> the graph's input
    output_mapper: Callable[[Any], Any] | None = None  # final state -> the answer

    @property
    def name(self) -> str:
        return str(self.card["name"])
