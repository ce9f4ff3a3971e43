"""All that a caller watches of one turn: its text, its status line and its activity."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from langchain_core.messages import BaseMessage

from ...engine.turn import ActiveTurn
from ...settings.serving import EngineSettings
from ...tasks import Content
from ..activity import Activity
from ..guards import StreamPolicy
from ..outputs import Results
from .answer import AnswerStream
from .conclusion import checked
from .run import GraphRun
from .speech import Speech
from .text import TextStream


class CallerView:
    def __init__(self, turn: ActiveTurn, settings: EngineSettings, policy: StreamPolicy) -> None:
        self._text, self._policy = TextStream(turn.emit), policy
        self._activity = Activity(
            self._text.emit, policy, turn.request.content.text, settings.show_tool_data
        )
        self._streams, request = turn.channel.streams, turn.request
        is_called = request.parent_task_id or "callDepth" in request.metadata
        self._is_for_an_agent = is_called and not (self._streams or "node" in request.route)

    async def follow(
        self,
        graph: Any,
        given: Any,
        config: Any,
        results: Results,
        added: Callable[[Any], list[BaseMessage]],
        **options: Any,
    ) -> GraphRun:
        """Runs the graph. `added` gives the messages of a state that belong to this turn."""
        speech = Speech(self._policy, self._activity.silenced)
        answer = AnswerStream(self._text, self._policy, speech, added)
        callbacks = [self._activity, answer] if self._streams else [self._activity]
        run = GraphRun(graph, results, answer, speech, streams=self._streams)
        await run.follow(given, config | {"callbacks": callbacks}, **options)
        return run

    def conclude(self, answer: Content, run: GraphRun, added: list[BaseMessage]) -> Content:
        """Adds what was said before the `answer`. Raises `ModelFailure` if that is no answer."""
        answer = checked(answer, added)
        said = run.speech.said(added) if self._policy.shows_chat else []
        earlier = [text for text in said if text.strip() not in answer.text]
        for text in earlier if self._streams else ():
            self._text.say(text)
        if self._is_for_an_agent:
            return replace(answer, text="\n\n".join((*earlier, answer.text)))
        return answer

    def stop(self) -> None:
        self._activity.close()
        self._text.end_step()
        self._text.flush()

    def stream_rest(self, text: str) -> None:
        self._text.say(text)
        self._text.flush()
