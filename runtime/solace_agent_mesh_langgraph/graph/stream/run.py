"""Follows one run of a graph through LangGraph's stream."""

from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig

from ...agent.definition import Graph
from ..compat import INTERRUPT
from ..guards import StreamPolicy
from ..messages import has_messages
from .activity import Activity
from .text import AnswerStream, Speech, TextStream


class GraphRun:
    def __init__(
        self,
        policy: StreamPolicy,
        activity: Activity,
        text: TextStream,
        added: Callable[[Any], list[BaseMessage]],
        on_update: Callable[[dict[str, Any]], None],
        *,
        streams: bool,
    ) -> None:
        """`added` picks this turn's messages from a state, and `on_update` takes nodes' updates."""
        self.values: Any = None  # the graph's output so far
        self.was_interrupted = False
        self.paused_values: Any = None  # of a subgraph, whose parent has none of its messages yet
        self.last_update: dict[str, Any] = {}  # what the last step that wrote anything wrote
        self.speech = Speech(policy, activity.silenced)
        self._answer = AnswerStream(text, policy, self.speech, added)
        self._activity, self._on_update, self._streams = activity, on_update, streams
        self._inner_values: dict[tuple[str, ...], Any] = {}
        self._update: dict[str, Any] = {}

    async def follow(self, graph: Graph, given: Any, config: RunnableConfig, context: Any) -> None:
        """Runs the graph until it ends or pauses."""
        modes: list[Any] = ["values", "updates", "custom"]
        callbacks: list[Any] = [self._activity]
        if self._streams:
            modes.append("messages")  # this mode also makes models give their tokens
            callbacks.append(self._answer)
        stream: Any = graph.astream(
            given,
            config | {"callbacks": callbacks},
            context=context,
            stream_mode=modes,
            output_keys=graph.output_channels,
            subgraphs=True,
            durability="sync",
        )
        async with aclosing(stream):
            async for subgraph, mode, chunk in stream:
                if mode == "messages":
                    self._answer.message(*chunk)
                elif mode == "custom":
                    self._note_progress(chunk)
                elif isinstance(chunk, dict) and INTERRUPT in chunk:  # 1.0 has it in one mode only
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
                        self._on_update(update)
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
