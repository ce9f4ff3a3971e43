"""Decides whose text the user may watch while a model writes it.

A streamed piece cannot be taken back. So a node's text is *held* until the end if a *guard* could
still change it: a later node, middleware, a reducer, or the node's own code.
"""

import inspect
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from langgraph.constants import END, START, TAG_NOSTREAM
from langgraph.graph.state import CompiledStateGraph, StateGraph

from ..agent.definition import Agent, Graph
from . import shape
from .compat import node_path
from .source import Source

log = logging.getLogger(__name__)

NodePath = tuple[str, ...]  # the subgraphs around a node, and then the node
_Builder = StateGraph[Any, Any, Any, Any]
_Compiled = CompiledStateGraph[Any, Any, Any, Any]

_AGENT = "langchain.agents.factory"
_REACT_AGENT = "langgraph.prebuilt.chat_agent_executor"
_TOOL_NODES = ("langgraph.prebuilt.tool_node.ToolNode", "langchain.tools.tool_node._ToolNode")
_PLAIN_REDUCERS = ("_operator", "langgraph.", "langchain.", "deepagents.")
# Middleware that leaves a model's text alone, by its package and then its module and class.
_HARMLESS = {
    "langchain.agents.middleware": """
        auto_mode.AutoMode context_editing.ContextEditing human_in_the_loop.HumanInTheLoop
        model_call_limit.ModelCallLimit model_fallback.ModelFallback model_retry.ModelRetry
        model_router.ModelRouter pii.PII provider_tool_search.ProviderToolSearch
        shell_tool.ShellTool summarization.Summarization todo.TodoList tool_error.ToolError
        tool_call_limit.ToolCallLimit tool_retry.ToolRetry tool_search.ToolSearch
        tool_selection.LLMToolSelector""",
    "deepagents.middleware": """
        _parent_notifier._ParentNotifier _prompt_caching._LazyAnthropicPromptCaching
        _tool_exclusion._ToolExclusion async_subagents.AsyncSubAgent filesystem.Filesystem
        memory.Memory patch_tool_calls.PatchToolCalls skills.Skills subagents.SubAgent
        summarization._DeepAgentsSummarization summarization.SummarizationTool
        unsupported_content.UnsupportedContent""",
    "langchain_anthropic.middleware": "prompt_caching.AnthropicPromptCaching",
    "langchain_aws.middleware": "prompt_caching.BedrockPromptCaching",
    "langchain_fireworks.middleware": "prompt_caching.FireworksPromptCaching",
}
_HARMLESS_CLASSES = {
    f"{package}.{name}Middleware" for package, names in _HARMLESS.items() for name in names.split()
}


class StreamPolicy:
    """What streams. It follows from the graph and `AGENT_STREAM`, and never from a request."""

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
        """Whether the user may watch the model call that LangChain's callback describes."""
        return not self.silences(call) and self.shows_node(call.get("metadata") or {})

    def silences(self, call: Mapping[str, Any]) -> bool:
        """Whether the call says by itself that its text is not for the user."""
        asked = {**(call.get("invocation_params") or {}), **(call.get("options") or {})}
        is_data = asked.get("ls_structured_output_format") or asked.get("response_format")
        is_summary = (call.get("metadata") or {}).get("lc_source") == "summarization"
        is_tagged = {TAG_NOSTREAM, "langsmith:nostream"} & {*(call.get("tags") or ())}
        return bool(is_tagged or (self._setting == "auto" and (is_data or is_summary)))

    # The next five take the name of a node of the outermost graph.

    def holds(self, node: str) -> bool:
        paths = [path for path in self._guards.reasons if path[0] == node]
        return not paths or any(map(self._why_held, paths))

    def is_harmless(self, node: str) -> bool:
        """Whether the node only runs tools, or is middleware that is known to leave text alone."""
        guards = self._guards
        return node in guards.sources and not any(path[0] == node for path in guards.reasons)

    def is_subgraph(self, node: str) -> bool:
        return (node,) not in self._guards.reasons

    def source(self, node: str) -> Source:
        return self._guards.sources.get(node) or Source(None)

    def routes(self, node: str) -> bool:
        """Whether the node chooses which node is next."""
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
        graphs = shape.with_subgraphs(self._agent.graph)
        known = {name for each in graphs for name in each.nodes} - {START}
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


class Guards:
    """What a graph's shape and source say could still change the text of each node."""

    def __init__(self, graph: Graph) -> None:
        self.reasons: dict[NodePath, str] = {}  # why a node's text is held; empty if it is not
        self.tools: dict[NodePath, bool] = {}  # whether middleware may change a ToolNode's calls
        self.sources: dict[str, Source] = {}  # of the outermost nodes
        self.routers: set[str] = set()  # the outermost nodes that have a conditional edge
        if isinstance(graph, CompiledStateGraph):
            self._read(graph, (), "")
            for name, node in graph.builder.nodes.items():
                self.sources[name] = Source(_function(node.runnable))
            self.routers = {name for name, edges in graph.builder.branches.items() if edges}

    def _read(self, graph: _Compiled, path: NodePath, outer_reason: str) -> None:
        edges = _Edges(graph.builder)
        for name, node in edges.nodes.items():
            here = (*path, name)
            if _is_tool_node(node):
                parts = vars(getattr(node, "runnable", node)).items()
                wrappers = [part for key, part in parts if key.endswith("wrap_tool_call")]
                self.tools[here] = any(map(_guard_in, wrappers))
            elif not _is_harmless(node):
                reason = outer_reason or _state_reason(graph) or edges.reason(name)
                if isinstance(node, CompiledStateGraph):
                    self._read(node, here, reason)
                else:
                    self.reasons[here] = reason or _own_reason(node)


_guards_of = shape.per_graph(Guards)


class _Edges:
    """Which nodes of one graph may run after, or beside, each other."""

    def __init__(self, builder: _Builder) -> None:
        self.nodes = {name: spec.runnable for name, spec in builder.nodes.items()}
        self._next: dict[str, set[str]] = {}
        self._forks: list[str] = []  # the nodes that may start several others at once
        joins = [(start, end) for starts, end in builder.waiting_edges for start in starts]
        has_tools = any(map(_runs_tools, self.nodes.values()))
        for name in (START, *self.nodes):
            ways = [{end} for start, end in (*builder.edges, *joins) if start == name]
            branches = builder.branches.get(name, {}).values()
            choosers = routers(builder, name)
            for branch, router in zip(branches, choosers, strict=True):
                # An edge that names no ends may lead anywhere. In a graph with tools, it is taken
                # to lead straight back to its own node only if its source names that node.
                skipped = {name} if has_tools and not router.mentions(name) else set()
                ways.append({*branch.ends.values()} if branch.ends else {*self.nodes} - skipped)
            jumps = Source(_function(self.nodes.get(name))).jumps()
            declared = builder.nodes[name].ends if name in self.nodes else ()
            ways.append({*(declared or (self.nodes if jumps else ()))})
            self._next[name] = set().union(*ways) & {*self.nodes}
            is_fork = any(jumps) or any(router.chooses_several() for router in choosers)
            if is_fork or sum(bool(way - {END}) for way in ways) > 1:
                self._forks.append(name)
        handlers = {n for n, s in builder.nodes.items() if getattr(s, "is_error_handler", False)}
        # No edge leads to these nodes, so any node or tool may jump to them.
        self._unconnected = {*self.nodes} - handlers - self._after(START)

    def reason(self, name: str) -> str:
        later = self._after(name) | self._unconnected
        forked = {n for fork in self._forks if name in self._after(fork) for n in self._after(fork)}
        beside = {other for other in forked if name not in self._after(other)}
        for others, when in ((later, "after"), (beside, "beside")):
            if guards := sorted(n for n in others - {name} if not _is_harmless(self.nodes[n])):
                return f"{guards[0]} may run {when} it"
        is_retried = name in self._next[name] and _home(_function(self.nodes[name])) != _AGENT
        return "it may run again, so its text may be a draft" if is_retried else ""

    def _after(self, start: str) -> set[str]:
        reached, waiting = set[str](), [start]
        while waiting:
            found = self._next[waiting.pop()] - reached
            reached |= found
            waiting += found
        return reached


def _state_reason(graph: Graph) -> str:
    if isinstance(graph.output_channels, str) or "messages" not in graph.output_channels:
        return "its graph's output has no messages"
    channel = graph.channels["messages"]
    reducer = getattr(channel, "operator", None) or getattr(channel, "reducer", None)
    is_plain = not reducer or _home(reducer).startswith(_PLAIN_REDUCERS)
    return "" if is_plain else "the reducer of messages may change its text"


def _own_reason(node: Any) -> str:
    """What may change a model's text before the node has returned it."""
    function = _function(node)
    source = Source(function)
    if _home(function) == _AGENT:  # `wrap_model_call` has no node, and is only in this closure
        guard = _guard_in(source.value("awrap_model_call_handler", unknown=object))
        return guard and f"{guard} may change its text"
    if _home(function) == _REACT_AGENT:
        return ""
    if source.is_decorated:
        return "its decorator may change its text"
    replies = [*source.replies()] or [source.mentions("push_message")]
    return "" if all(replies) else "its code does not simply return a model's reply in messages"


def _is_harmless(node: Any) -> bool:
    """Whether it is a ready-made node that neither speaks to the user nor changes what was said."""
    function = _function(node)
    if _home(function) == _REACT_AGENT:
        return bool(function.__name__.endswith("generate_structured_response"))
    return _runs_tools(node) or (inspect.ismethod(function) and not _guard_in(function))


def _guard_in(handler: Any) -> str:
    """The name of the first middleware in a chain of hooks that is not known to be harmless."""
    for hook in _hooks(handler):
        owner = getattr(hook, "__self__", None)
        is_known = _class_of(owner) in _HARMLESS_CLASSES or (
            _home(hook) == "langchain.agents.middleware.types"
            and hook.__qualname__.startswith("dynamic_prompt.")
        )
        if not is_known or getattr(owner, "apply_to_output", False):  # of PIIMiddleware
            return type(owner or hook).__name__
    return ""


def _hooks(handler: Any) -> Iterator[Any]:
    """The middleware's hooks in a handler, which `create_agent` nests in closures."""
    if callable(handler):
        handler = inspect.unwrap(handler, stop=inspect.ismethod)
        if _home(handler) != _AGENT:
            yield handler
        else:
            for cell in handler.__closure__ or ():
                yield from _hooks(cell.cell_contents)


def _runs_tools(node: Any) -> bool:
    return _is_tool_node(node) or Source(_function(node)).only_answers_tool_calls()


def _is_tool_node(node: Any) -> bool:
    return _class_of(getattr(node, "runnable", node)) in _TOOL_NODES  # also `with_fallbacks`


@shape.per_graph
def leaves_notes(graph: Graph) -> bool:
    """Whether a node speaks to the model as the user. A bare string gets that role too."""
    graphs = shape.with_subgraphs(graph)
    builders = (each.builder for each in graphs if isinstance(each, CompiledStateGraph))
    nodes = (node for builder in builders for node in builder.nodes.values())
    return any(Source(_function(node.runnable)).adds_user_message() for node in nodes)


def routers(builder: _Builder, node: str) -> list[Source]:
    """The function of each conditional edge that leaves the node."""
    return [Source(_function(branch.path)) for branch in builder.branches.get(node, {}).values()]


def _function(runnable: Any) -> Any:
    """What a node or an edge runs. For a sync function, `afunc` is a partial that calls `func`."""
    # Read `__dict__`, since a wrapper passes unknown attributes on to code that may raise.
    parts = getattr(runnable, "__dict__", {})
    if "bound" in parts:  # as after `with_config`
        return _function(parts["bound"])
    function = parts.get("afunc")
    return function if inspect.isroutine(function) else parts.get("func") or function


def _home(function: Any) -> str:
    return getattr(function, "__module__", None) or ""


def _class_of(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"
