"""Follows one run of a graph through LangGraph's stream."""

from contextlib import aclosing
from typing import Any

from langchain_core.runnables import RunnableConfig

from ..messages import has_messages
from ..outputs import Results
from .answer import AnswerStream
from .speech import Speech

_INTERRUPT = "__interrupt__"


class GraphRun:
    def __init__(
        self, graph: Any, results: Results, answer: AnswerStream, speech: Speech, *, streams: bool
    ) -> None:
        self.speech = speech
        self.values: Any = None  # the graph's output so far
        self.was_interrupted = False
        self.paused_values: Any = None  # of a subgraph, whose parent has none of its messages yet
        self.last_update: dict[str, Any] = {}  # what the last step that wrote anything wrote
        self._graph, self._results, self._answer, self._streams = graph, results, answer, streams
        self._inner_values: dict[tuple[str, ...], Any] = {}
        self._update: dict[str, Any] = {}

    async def follow(self, given: Any, config: RunnableConfig, **options: Any) -> None:
        graph, answer, modes = self._graph, self._answer, ["values", "updates", "custom"]
        if self._streams:
            modes.append("messages")  # which is also what has models give their tokens
        stream = graph.astream(
            given,
            config,
            stream_mode=modes,
            output_keys=graph.output_channels,
            subgraphs=True,
            **options,
        )
        async with aclosing(stream):
            async for subgraph, mode, chunk in stream:
                if mode == "messages":
                    answer.message(*chunk)
                elif mode == "custom":
                    self._note_progress(chunk)
                elif isinstance(chunk, dict) and _INTERRUPT in chunk:  # 1.0 has it in one mode only
                    self.was_interrupted = True
                    self.paused_values = self.paused_values or self._inner_values.get(subgraph)
                elif mode == "updates":
                    self._note_updates(chunk, is_root=not subgraph)
                else:
                    self._note_values(subgraph, chunk)

    def _note_progress(self, chunk: Any) -> None:
        match chunk:
            case str(text) | {"status": str(text)} | {"progress": str(text)}:
                self._answer.status(text)

    def _note_updates(self, by_node: dict[str, Any], *, is_root: bool) -> None:
        for node, updates in by_node.items():
            for update in updates if isinstance(updates, list) else [updates]:
                if isinstance(update, dict) and not node.startswith("__"):
                    self.last_update = self._update = self._update | update
                    if is_root:
                        self._results.note(update)
                if is_root:
                    self.speech.note(node, update)

    def _note_values(self, subgraph: tuple[str, ...], values: Any) -> None:
        self._update = {}
        if not subgraph:
            self.values = values
            self._inner_values.clear()
            self.speech.end_step()
            if self._streams:
                self._answer.step_ended(values)
        elif has_messages(values):
            self._inner_values[subgraph] = values
