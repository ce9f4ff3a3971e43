"""One turn on the graph: begun, answered or resumed, according to its thread's last checkpoint."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    convert_to_openai_messages,
)
from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import CONFIG_KEY_CHECKPOINTER
from langgraph.constants import END
from langgraph.errors import is_invalid_resume
from langgraph.types import Command, Durability, StateSnapshot, StreamMode
from pydantic import ValidationError

from ..agent.definition import Agent
from ..errors import TaskError
from ..tasks import Content, Outcome, Question
from . import inputs, outputs, shape
from .activity import Activity
from .current import Task, running_task
from .delegation import is_late, is_new
from .events import Status
from .history import (
    added_since,
    closing_results,
    continues,
    has_messages,
    messages_in,
    stored_messages,
)
from .pauses import has_breakpoints, pending_questions
from .questions import BREAKPOINT, ask, read_answers
from .run import Run
from .saver import ThreadSaver
from .streaming import TextStream

# Keys in a checkpoint's metadata, by which a later attempt knows how far this turn got.
TURN = "sam_turn"
LAST_EARLIER_MESSAGE = "sam_after"
ENDED_AS = "sam_ended"

_MODES: list[StreamMode] = ["values", "custom"]


class GraphTurn:
    def __init__(
        self,
        agent: Agent,
        run: Run,
        saver: ThreadSaver,
        *,
        durability: Durability,
        show_tool_data: bool,
    ) -> None:
        self.text = TextStream(run.emit)
        self.activity = Activity(self.text.emit, show_tool_data=show_tool_data)
        self.touched = False  # whether the thread holds any of this turn's work
        self._agent, self._graph = agent, agent.graph
        self._run, self._request = run, run.request
        self._saver = saver
        self._durability = durability
        self._config = self._config_for(saver)
        self._earlier: list[BaseMessage] = []

    async def take(
        self, last_asked: Callable[[], Awaitable[list[Question]]], conversation: ThreadSaver | None
    ) -> Outcome:
        """A delegated turn starts from `conversation`."""
        content = await self._run.caller.fetch(self._request.content)
        running_task.set(self._task(content))
        state = await self._state(self._saver)
        marks: Mapping[str, Any] = (state and state.metadata) or {}
        ours = self.touched = marks.get(TURN) == self._request.turn_id
        if ours and ENDED_AS in marks:
            return Outcome(marks[ENDED_AS], Content(f"The task {marks[ENDED_AS]} unfinished."))
        pending = pending_questions(self._graph, state) if state and ENDED_AS not in marks else []
        if ours:
            self._saver.stamp = {key: marks[key] for key in (TURN, LAST_EARLIER_MESSAGE)}
            at_breakpoint = pending and pending[0].id == BREAKPOINT
            return ask(pending) if at_breakpoint else await self._execute(None)
        asked = await last_asked() if state and state.tasks and ENDED_AS not in marks else []
        if is_late(self._request, asked or pending):
            return Outcome("rejected", Content("That question is no longer open."))
        if (asked or pending) and is_new(self._request):
            await self._end_steps(self._saver, {TURN: "", ENDED_AS: "canceled"})
            state, asked, pending = await self._state(self._saver), [], []
        if state and asked and not pending:
            # An earlier attempt's answer took effect. What it wrote is this turn's own work.
            state = await self._state(self._saver, state.config["configurable"]["checkpoint_id"])
        self._earlier = messages_in(state and state.values)
        if asked or pending:
            return await self._answer(asked or pending, pending, content)
        return await self._begin(state, conversation if state is None else None)

    async def close(self, saver: ThreadSaver, state: str) -> None:
        """Drops the steps and questions still open, so that the next turn starts afresh."""
        await self._end_steps(saver, {TURN: self._request.turn_id, ENDED_AS: state})

    async def _end_steps(self, saver: ThreadSaver, stamp: dict[str, str]) -> None:
        saver.stamp = stamp
        await self._graph.aupdate_state(self._config_for(saver), None, as_node=END)

    async def _begin(
        self, state: StateSnapshot | None, conversation: ThreadSaver | None
    ) -> Outcome:
        agent, task, message_id = self._agent, running_task.get(), self._request.turn_id
        self._mark(message_id)
        stale = {"structured_response"}
        if agent.input_mapper:
            given = await _settled(agent.input_mapper(task))
        elif agent.takes_messages and not agent.input_key:
            given = inputs.messages_input(agent, task, message_id)
        else:
            given = inputs.structured_input(agent, task)
            if not agent.input_key and not agent.graph.checkpointer:
                stale |= shape.request_keys(agent.graph)
        self._saver.omit(stale)
        if isinstance(given, dict) and isinstance(given.get("messages"), list):
            given = given | {
                "messages": await self._lead_in(state, conversation) + given["messages"]
            }
        try:
            return await self._execute(given)
        except KeyError as error:
            if name := inputs.missing_field(self._graph, error, given):
                raise TaskError(f"Invalid input. {name}: Field required.") from error
            raise

    async def _lead_in(
        self, state: StateSnapshot | None, conversation: ThreadSaver | None
    ) -> list[Any]:
        """What has to precede the user's message for the history to be whole."""
        if conversation:
            state = await self._state(conversation)
            self._earlier = messages_in(state and state.values)
        elif not shape.overwrites_messages(self._graph):
            state = None
        closing: Any = closing_results(self._earlier)
        if shape.wants_dict_messages(self._graph):
            closing = convert_to_openai_messages(closing)
        return [*stored_messages(state and state.values), *closing]

    async def _answer(
        self, asked: list[Question], pending: list[Question], reply: Content
    ) -> Outcome:
        # Only what the user saw is answered: a crashed attempt may have reached the next question.
        answers = read_answers(asked, reply)
        if not answers:
            return ask(pending, "That is not a clear answer, so nothing has been done.")
        self._mark(self._earlier[-1].id if self._earlier else None)
        if answers.get(BREAKPOINT) is False:
            self.touched = True
            return Outcome("canceled", Content("Stopped, as you asked."))
        due = {q.id: answers[q.id] for q in pending if q.id in answers and q.id != BREAKPOINT}
        try:
            return await self._execute(Command(resume=due) if due else None)
        except ValidationError as error:
            if not is_invalid_resume(error):
                raise
            return ask(await self._pending(), f"That answer does not fit. {inputs.explain(error)}")

    async def _execute(self, given: Any) -> Outcome:
        self.touched = True
        values, interrupted = None, False
        stream: Any = self._graph.astream(
            given,
            self._config | {"callbacks": [self.activity], "run_name": self._agent.name},
            context=shape.context_for(
                self._graph, user_id=self._request.user_id, thread_id=self._request.context_id
            ),
            stream_mode=[*_MODES, "messages"] if self._run.caller.streams else _MODES,
            output_keys=self._graph.output_channels,
            subgraphs=True,
            durability=self._durability,
        )
        async with aclosing(stream):
            async for subgraph, mode, chunk in stream:
                if mode == "messages" and self._is_news(chunk[0]):
                    self.text.add(chunk[0])
                elif mode == "custom" and isinstance(chunk, str):
                    self.text.emit(Status(chunk))
                elif mode == "values" and not subgraph:
                    if isinstance(chunk, dict) and "__interrupt__" in chunk:
                        interrupted = True
                    else:
                        values = chunk
                        self.text.end_step()
        if (interrupted or has_breakpoints(self._graph)) and (pending := await self._pending()):
            return self._paused(pending, values)
        return Outcome("completed", await self._answer_in(values))

    def _is_news(self, message: BaseMessage) -> bool:
        """Tokens always are. A whole message may be history that a node hands back."""
        if isinstance(message, AIMessageChunk):
            return True
        if not isinstance(message, AIMessage) or shape.is_functional(self._graph):
            return False
        return all(message.id != each.id for each in self._earlier)

    def _paused(self, pending: list[Question], values: Any) -> Outcome:
        """A draft that is up for approval goes out with the question."""
        draft = outputs.from_messages(self._added(values))
        outcome = ask(pending, "" if draft.text == outputs.NO_ANSWER else draft.text)
        return replace(outcome, content=replace(outcome.content, files=draft.files))

    async def _answer_in(self, values: Any) -> Content:
        if self._agent.output_mapper:
            return outputs.from_value(await _settled(self._agent.output_mapper(values)))
        if not has_messages(values):
            return outputs.from_value(values)
        data = None
        if isinstance(values, Mapping):
            rest = {key: value for key, value in values.items() if key != "messages"}
            data = rest.get(
                "structured_response", None if self._agent.takes_messages else rest or None
            )
        return outputs.from_messages(self._added(values), data, shape.direct_tools(self._graph))

    def _added(self, values: Any) -> list[BaseMessage]:
        messages, earlier = messages_in(values), self._earlier
        # This holds for messages without ids too, but a replaced list can just look the same.
        replaced = shape.overwrites_messages(self._graph) and len(messages) == len(earlier)
        begun = self._saver.stamp[LAST_EARLIER_MESSAGE] == self._request.turn_id
        if earlier and not (begun and replaced) and continues(messages, earlier):
            messages = messages[len(earlier) :]
        ids = {self._saver.stamp[LAST_EARLIER_MESSAGE], *(message.id for message in earlier)}
        return added_since(messages, ids)

    def _mark(self, last_earlier_message: str | None) -> None:
        self._saver.stamp = {
            TURN: self._request.turn_id,
            LAST_EARLIER_MESSAGE: last_earlier_message or "",
        }

    async def _pending(self) -> list[Question]:
        state = await self._graph.aget_state(self._config, subgraphs=True)
        return pending_questions(self._graph, state)

    async def _state(self, saver: ThreadSaver, checkpoint_id: str = "") -> StateSnapshot | None:
        """The latest state includes the writes of an unfinished step. A named one does not."""
        config = self._config_for(saver)
        if checkpoint_id:
            config["configurable"]["checkpoint_id"] = checkpoint_id
        elif await saver.peek(config) is None:
            return None
        return await self._graph.aget_state(config, subgraphs=True)

    def _config_for(self, saver: ThreadSaver) -> RunnableConfig:
        return {
            "configurable": {
                "thread_id": self._request.context_id,
                "user_id": self._request.user_id,
                "checkpoint_ns": "",
                CONFIG_KEY_CHECKPOINTER: saver,
            }
        }

    def _task(self, content: Content) -> Task:
        request = self._request
        return Task(
            task_id=request.task_id,
            context_id=request.context_id,
            message_id=request.message_id,
            user_id=request.user_id,
            metadata=request.metadata,
            text=content.text,
            data=content.data,
            files=content.files,
        )


async def _settled(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result
