"""Decides which model calls the user may watch. A wrong piece cannot be taken back."""

import logging
from collections import Counter
from typing import Any, NamedTuple

from ...agent.definition import Agent
from .topology import Position, position

log = logging.getLogger(__name__)

HITS_PER_MISS = 4  # how often a call must have been the answer for each time that it was not


class Site(NamedTuple):
    """Where a model is called. It is the same from one request to the next."""

    path: tuple[str, ...]  # the subgraphs, and then the node
    has_tools: bool
    examines: bool  # whether the prompt is about the user's message, as a router's is
    order: int = 0  # among such calls in one run of the node


class StreamPolicy:
    """One for each agent. It learns from every request, and forgets at a restart."""

    def __init__(self, agent: Agent, setting: str) -> None:
        self.is_auto, self.shows_all = setting == "auto", setting == "all"
        self.nodes = frozenset() if setting in ("auto", "all", "none") else {*setting.split(",")}
        outputs = agent.graph.output_channels
        # Whether the answer is a message, and not data or whatever a mapper makes of it.
        self.is_chat = not (isinstance(outputs, str) or agent.output_mapper) and (
            "messages" in outputs
        )
        self._positions: dict[Site, Position] = {}
        self._scores: Counter[Site] = Counter()
        if self.nodes and (unknown := self.nodes - (known := _node_names(agent.graph))):
            log.warning(
                "AGENT_STREAM names no node of %s: %s. Its nodes are: %s",
                *(agent.name, ", ".join(sorted(unknown)), ", ".join(sorted(known))),
            )

    def position(self, graph: Any, site: Site) -> Position:
        if site not in self._positions:
            self._positions[site] = position(graph, site.path, has_tools=site.has_tools)
        return self._positions[site]

    def expects_answer(self, site: Site, place: Position, *, is_answered: bool) -> bool:
        looks_right = self.is_chat and place == Position.LAST and not (site.examines or is_answered)
        return place != Position.REDACTED and self._scores[site] + looks_right > 0

    def learn(self, site: Site, *, was_answer: bool) -> None:
        score = self._scores[site] + (1 if was_answer else -HITS_PER_MISS)
        # Bounded, so that a long record does not outweigh what the graph does today.
        self._scores[site] = max(-2 * HITS_PER_MISS, min(HITS_PER_MISS, score))


def _node_names(graph: Any) -> set[str]:
    graphs = (graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True)))
    return {name for each in graphs for name in getattr(each, "nodes", ()) if name != "__start__"}
