"""Decides whose text the user may watch. A wrong piece cannot be taken back."""

import logging
from collections.abc import Mapping
from typing import Any

from langgraph.constants import START, TAG_NOSTREAM

from ...agent.definition import Agent
from .. import shape
from ..compat import node_path
from .source import Source
from .topology import Guards, NodePath

log = logging.getLogger(__name__)

_guards_of = shape.per_graph(Guards)


class StreamPolicy:
    """It follows from the graph and `AGENT_STREAM`, and from no request."""

    def __init__(self, agent: Agent, setting: str) -> None:
        self._agent, self._setting, self._guards = agent, setting, _guards_of(agent.graph)
        self._named = set() if setting in ("auto", "all", "none") else {*setting.split(",")}

    @property
    def shows_chat(self) -> bool:
        """Whether the user sees other messages than the answer, once they are final."""
        return self._setting != "none" and not (self._agent.output_mapper or self._agent.output_key)

    def shows_node(self, metadata: Mapping[str, Any]) -> bool:
        return not self._why_held(node_path(metadata))

    def shows_call(self, call: Mapping[str, Any]) -> bool:
        """Whether it shows the model call that LangChain's callback describes."""
        return not self.silences(call) and self.shows_node(call.get("metadata") or {})

    def silences(self, call: Mapping[str, Any]) -> bool:
        """Whether the call says by itself that its text is not for the user."""
        asked = {**(call.get("invocation_params") or {}), **(call.get("options") or {})}
        is_data = asked.get("ls_structured_output_format") or asked.get("response_format")
        is_summary = (call.get("metadata") or {}).get("lc_source") == "summarization"
        is_tagged = {TAG_NOSTREAM, "langsmith:nostream"} & {*(call.get("tags") or ())}
        return bool(is_tagged or (self._setting == "auto" and (is_data or is_summary)))

    # Of a node of the outermost graph:

    def holds(self, node: str) -> bool:
        paths = [path for path in self._guards.reasons if path[0] == node]
        return not paths or any(map(self._why_held, paths))

    def is_harmless(self, node: str) -> bool:
        """Whether it only runs tools, or is middleware that is known to leave text alone."""
        guards = self._guards
        return node in guards.sources and not any(path[0] == node for path in guards.reasons)

    def is_subgraph(self, node: str) -> bool:
        return (node,) not in self._guards.reasons

    def source(self, node: str) -> Source:
        return self._guards.sources.get(node) or Source(None)

    def routes(self, node: str) -> bool:
        """Whether it chooses which node is next."""
        return node in self._guards.routers or bool(self.source(node).jumps())

    def guards_tools(self, metadata: Mapping[str, Any]) -> bool:
        """Whether middleware may change the tool calls of this node's model."""
        graph = node_path(metadata)[:-1]
        return any(path[:-1] == graph and guarded for path, guarded in self._guards.tools.items())

    def describe(self) -> tuple[list[str], list[str]]:
        """The nodes that stream, and each of the others with its reason."""
        paths = [*self._guards.reasons] or [(n,) for n in self._agent.graph.nodes if n != START]
        reasons = {"/".join(path): self._why_held(path) for path in paths}
        held = [f"{node}: {reason}" for node, reason in reasons.items() if reason]
        return [node for node, reason in reasons.items() if not reason], held

    def warn_of_unknown_nodes(self) -> None:
        graph = self._agent.graph
        graphs = (graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True)))
        known = {name for each in graphs for name in getattr(each, "nodes", ())} - {START}
        if unknown := self._named - known:
            log.warning(
                "AGENT_STREAM names no node of %s: %s. Its nodes are: %s",
                *(self._agent.name, ", ".join(sorted(unknown)), ", ".join(sorted(known))),
            )

    def _why_held(self, path: NodePath) -> str:
        if self._setting != "auto":
            # An agent inside a tool has nodes of the same names as the agent around it.
            tools = (tool for tool in self._guards.tools if path[: len(tool)] == tool)
            is_named = self._setting == "all" or self._named & {*next(tools, path)}
            return "" if is_named else f"AGENT_STREAM is {self._setting}"
        if self._agent.output_mapper:
            return "the output mapper may change its text"
        if self._agent.output_key:
            return f"the answer is the key {self._agent.output_key}"
        return self._guards.reasons.get(path, "no edges show what follows it")
