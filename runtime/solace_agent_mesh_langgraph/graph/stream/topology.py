"""Reads from a graph's edges whether a node is likely to have the last word."""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from langgraph.constants import END, START

# The middleware of LangChain and Deep Agents that runs after the model, and leaves its text alone.
_HARMLESS = (
    "AsyncSubAgentMiddleware",
    "HumanInTheLoopMiddleware",
    "ModelCallLimitMiddleware",
    "ShellToolMiddleware",
    "TodoListMiddleware",
    "ToolCallLimitMiddleware",
    "_ParentNotifierMiddleware",
    "generate_structured_response",
)
_AFTER_MODEL = re.compile(r".*\.after_model|post_model_hook")
_MODEL_ENTRY = re.compile(r"model|agent|.*\.before_model|pre_model_hook")


class Position(IntEnum):
    """A node in a subgraph is in as much doubt as the most doubtful node around it."""

    LAST = 0  # it ends the graph, or is the model of a tool loop that does
    INNER = 1  # other nodes follow it or run beside it, or the edges do not tell
    LOOPING = 2  # the work can come back to it, as a draft does from its critic
    REDACTED = 3  # its text is checked for personal data or harm before anyone may see it


def position(graph: Any, path: Sequence[str], *, has_tools: bool) -> Position:
    """Of the node at `path`, whose earlier names are those of the subgraphs around it."""
    if not hasattr(graph, "builder") or not path or path[0] not in graph.builder.nodes:
        return Position.INNER
    edges, (node, *inner) = _Edges(graph.builder), path
    own = edges.position(node, has_tools=has_tools and not inner, is_subgraph=bool(inner))
    if "messages" not in graph.channels:
        own = max(own, Position.INNER)
    if not inner:
        return own
    subgraph = dict(graph.get_subgraphs()).get(node)
    return max(own, position(subgraph, inner, has_tools=has_tools))


class _Edges:
    def __init__(self, builder: Any) -> None:
        self._nodes = builder.nodes
        self._fixed: dict[str, set[str]] = {name: set() for name in (START, *self._nodes)}
        self._chosen: dict[str, set[str]] = {name: set() for name in self._fixed}
        joins = ((start, end) for starts, end in builder.waiting_edges for start in starts)
        for start, end in (*builder.edges, *joins):
            self._fixed[start].add(end)
        for name, branches in builder.branches.items():
            for branch in branches.values():  # one that names no ends may lead anywhere
                ends = branch.ends.values() if branch.ends else {END, *self._nodes} - {name}
                self._chosen[name].update(ends)
        self._jumps = {name: set(spec.ends or ()) for name, spec in self._nodes.items()}
        # An agent's last hook has a way back to the model for tool calls, which is no critic's.
        for name in filter(_AFTER_MODEL.fullmatch, self._nodes):
            if not any("model" in getattr(f, "__can_jump_to__", ()) for f in self._hooks(name)):
                self._chosen[name] -= {n for n in self._nodes if _MODEL_ENTRY.fullmatch(n)}

    def position(self, node: str, *, has_tools: bool, is_subgraph: bool) -> Position:
        if any(map(self._redacts, self._nodes)):
            return Position.REDACTED
        if self._is_last(node, has_tools, is_subgraph) and not self._has_sibling(node):
            return Position.LAST
        return Position.LOOPING if node in self._reached(node, self._is_tools) else Position.INNER

    def _is_last(self, node: str, has_tools: bool, is_subgraph: bool) -> bool:
        following = self._after_hooks(node)
        if not following:  # unless it jumps with a `Command` that the graph was not told of
            return self._reached(START).issuperset(self._nodes)
        if following == {END}:
            return True
        if is_subgraph:  # agents of a swarm or a supervisor leave by a tool call, or else end
            return not (self._fixed[node] | self._chosen[node]) - {END}
        return END in following and (has_tools or any(map(self._is_tools, following)))

    def _after_hooks(self, node: str) -> set[str]:
        following = self._next(node)
        passed = {node}
        while hooks := {name for name in following if name.startswith(_HARMLESS)} - passed:
            passed |= hooks
            following = following.union(*map(self._next, hooks))
        is_checked = any(map(_AFTER_MODEL.fullmatch, following - passed))
        return following - (passed - {node}) - ({END} if is_checked else set())

    def _has_sibling(self, node: str) -> bool:
        return any(node in ends and len(ends - {END}) > 1 for ends in self._fixed.values())

    def _is_tools(self, node: str) -> bool:
        runnable = getattr(self._nodes.get(node), "runnable", None)
        return hasattr(runnable, "tools_by_name") or "tool" in node.lower()

    def _redacts(self, node: str) -> bool:
        middleware = getattr(self._hooks(node)[0], "__self__", None)
        return any(getattr(middleware, flag, False) for flag in ("apply_to_output", "check_output"))

    def _hooks(self, node: str) -> list[Any]:
        return [getattr(self._nodes[node].runnable, name, None) for name in ("func", "afunc")]

    def _next(self, node: str) -> set[str]:
        return set().union(*(e.get(node, ()) for e in (self._fixed, self._chosen, self._jumps)))

    def _reached(self, start: str, is_barrier: Any = lambda _: False) -> set[str]:
        reached: set[str] = set()
        waiting = [start]
        while waiting:
            found = {n for n in self._next(waiting.pop()) - reached if not is_barrier(n)}
            reached |= found
            waiting += found
        return reached
