"""One attempt at a turn, from top to bottom.

It prepares the run's context, and reads the thread's last checkpoint to see whether the turn
begins a request, answers a question or resumes after a crash. Each of the three ends in `_execute`,
which runs the graph and reads its answer or its questions.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.types import Command

from ..agent.context import make_context, server_ids
from ..agent.definition import Agent
from ..engine import answers, outcomes
from ..engine.current import Task, running_task, user_of
from ..engine.turn import ActiveTurn, active_fence
from ..errors import TaskError
from ..files import Artifacts
from ..settings.serving import EngineSettings
from ..storage.contract import Lease, LeaseLost
from ..tasks import Content, Outcome, Pause, Question, Request, State, Steps, Usage
from . import inputs, outputs, shape
from .beginning import first_input
from .compat import ending_steps, node_watcher
from .for_nodes import ChatFiles, Outbox, running_files
from .guards import StreamPolicy
from .interrupts.consent import consent
from .interrupts.handover import AnswerFiles, Handover
from .interrupts.pending import BREAKPOINT, has_breakpoints, state_update, with_review
from .interrupts.questions import (
    approves_any,
    ask,
    ask_again,
    explain_misfit,
    gives_up,
    has_only_files,
    may_misfit,
    read_answers,
)
from .messages import (
    added_since,
    as_declared,
    continues,
    messages_in,
    size_of_state,
    stored_messages,
    user_message,
)
from .models.replies import ModelFailure
from .models.watch import ModelWatch, model_watch
from .outputs import Results
from .steps import StepFence, StepLog, step_fence, step_log
from .stream.activity import Activity
from .stream.run import GraphRun
from .stream.text import TextStream
from .thread import (
    BEFORE_FEEDBACK,
    BEGAN,
    LAST_EARLIER_MESSAGE,
    STALE,
    TURN,
    GraphChanged,
    GraphThread,
    Threads,
)

log = logging.getLogger(__name__)

# Up to this, a conversation does not count against the budget, so plain chats never wait for it.
SMALL_STATE_BYTES = 1_000_000
_STOPPED = "Stopped, as you asked."


class GraphExecution:
    """The engine's `Execution`."""

    def __init__(
        self,
        current: Callable[[], tuple[Agent, Threads]],
        turn: ActiveTurn,
        lease: Lease,
        settings: EngineSettings,
        artifacts: Artifacts | None,
    ) -> None:
        """`current` gives the agent with its latest graph, and the threads of that graph."""
        self._current, self._turn, self._request = current, turn, turn.request
        self._lease, self._settings, self._artifacts = lease, settings, artifacts
        self.steps, self._step_log = Steps(), StepLog()
        self._models = ModelWatch(settings, self._step_log)
        self._text = TextStream(turn.emit)
        self._context: Any = None  # the graph's runtime context
        self._earlier: list[BaseMessage] = []  # the history before this turn
        self._asked: Outcome | None = None  # the questions that this turn answers
        self._began = turn.request.turn_id  # the turn whose message started the graph's run
        self._attached: list[BaseMessage] = []  # the files that came with the run's answers
        self._has_run = False
        # A turn that fails before the thread holds any of its work leaves an open question open.
        self._was_refused = False
        self._open(*current())

    # What the worker calls.

    @property
    def usage(self) -> dict[str, Usage]:
        return self._models.usage

    async def run(self) -> Outcome:
        if not (upkeep := self._agent.upkeep):
            return await self._watched()
        build = await upkeep.for_a_task()  # waits for the next build if the last has died
        if (current := self._current())[0] is not self._agent:
            self._open(*current)
        async with nullcontext() if self._agent.factory else build.in_use():
            return await self._watched()

    def stop(self) -> None:
        self._thread.saver.revoke()
        self._outbox.close()
        self._activity.close()
        self._text.end_step()
        self._text.flush()
        self.steps = self._step_log.close()

    async def abandon(self, state: State) -> None:
        try:
            if not self._was_refused:
                await self._thread.abandon(state)
        except LeaseLost:
            raise
        except Exception as error:
            log.warning("Could not close the turn's open steps: %s", type(error).__name__)

    def stream_rest(self, text: str) -> None:
        self._text.say(text)
        self._text.flush()

    # Before the run.

    def _open(self, agent: Agent, threads: Threads) -> None:
        self._thread = GraphThread(threads, self._request, self._lease)
        self._outbox = Outbox(self._thread.saver, self._request.turn_id)
        self._files = ChatFiles(self._turn, threads.storage, self._artifacts, self._outbox)
        self._use(agent)

    def _use(self, agent: Agent) -> None:
        self._agent, self._graph = agent, agent.graph
        self._policy = StreamPolicy(agent, self._settings.stream)
        said, show_tool_data = self._request.content.text, self._settings.show_tool_data
        self._activity = Activity(self._text.emit, self._policy, said, show_tool_data)

    async def _watched(self) -> Outcome:
        """Puts the fence, the limits and the log around the turn, and explains a model's error."""
        step_fence.set(StepFence(active_fence.get()))
        model_watch.set(self._models)
        step_log.set(self._step_log)
        node_watcher.set(self._step_log)
        resources, thread = AsyncExitStack(), self._thread
        try:
            try:
                await self._prepare(resources)
            except Exception:
                self._was_refused = (await thread.last_marks()).get(TURN) != self._request.turn_id
                raise
            try:
                return self._with_sent_files(_with_user_message(await self._run(), self._request))
            except Exception as error:
                has_work = self._has_run or thread.is_ours or isinstance(error, GraphChanged)
                self._was_refused = not has_work
                raise
        except Exception as error:
            self._step_log.note_failure(error)
            if (failure := self._models.explain(error)) is None:
                raise
            raise self._reported(failure, error) from None
        finally:
            self._models.forget()
            await resources.__aexit__(*sys.exc_info())

    def _reported(self, failure: ModelFailure, error: Exception) -> TaskError:
        cause = None if isinstance(error, ModelFailure) else error
        log.error("The turn failed because of its model: %s", failure.kind, exc_info=cause)
        self._thread.repair = failure.repair
        details = f"\n\n{type(cause).__name__}: {str(cause)[:4000]}"
        return TaskError(f"{failure}{details if cause and self._settings.show_errors else ''}")

    async def _prepare(self, resources: AsyncExitStack) -> None:
        """Makes the run's config and context, and its graph if a factory builds for each run."""
        agent, thread, request, graph = self._agent, self._thread, self._request, self._graph
        values = agent.context.values
        if agent.context.request_keys:
            values |= await thread.requested_context(agent.context.request_keys)
        ids, run_id = server_ids(agent.graph_id or agent.name), UUID(request.turn_id)
        thread.configurable = values | ids | {"run_id": str(run_id)}
        # Keep the id a UUID: with text, a graph that a node invokes twice ignores its second input.
        thread.metadata = ids | {"run_id": run_id}
        thread.saver.unstored = tuple(values)
        caller = {"user_id": request.graph_user_id, "thread_id": request.context_id}
        if agent.factory:
            assert graph.store is not None
            known = thread.configurable | caller
            config = _with_user({"configurable": known, "metadata": thread.metadata}, self._turn)
            built = await agent.factory(config, user_of(self._turn), graph.store, values, resources)
            graph = built.copy({"store": graph.store, "checkpointer": graph.checkpointer})
            thread.use(graph)
            self._use(replace(agent, graph=graph))
        self._context = make_context(graph.context_schema, values, caller)

    # Begin, answer or resume.

    async def _run(self) -> Outcome:
        request, thread = self._request, self._thread
        content = await self._load()
        running_task.set(self._task(request, content))
        self._files.of_this_message = content.files
        running_files.set(self._files)
        if thread.is_ours:
            await self._restore_files(request, content)
            return await self._resume()
        asked, pending = await thread.asked(), thread.pending()
        if (asked or pending) and answers.is_new(request):
            await thread.abandon("canceled", as_ours=False)
            await thread.load()
        elif asked and asked.outcome:
            if not answers.is_answer(request, asked):
                return answers.repeat(asked.outcome)
            await thread.check_resumable()
            await self._restore_files(asked.request, content)
            return await self._answer(
                _with_user_message(asked.outcome, asked.request), pending, content
            )
        elif pending and thread.in_own_checkpointer:  # which may outlive our records
            await thread.check_resumable()
            await self._restore_files(request, content)
            return await self._answer(_with_user_message(ask(pending), request), pending, content)
        elif pending:  # the user's last reply was a failure, not this question
            return ask(pending)
        elif answers.names_its_question(request):
            return answers.no_longer_open()
        return await self._begin()

    async def _load(self) -> Content:
        """Loads the thread and the message's files, and holds neither while it waits for memory."""
        turn, thread = self._turn, self._thread
        await thread.load()
        with turn.ticket.unloading(thread.unload):
            size = thread.state and size_of_state(thread.state.values)
            await turn.ticket.make_room_for(size if size and size > SMALL_STATE_BYTES else 0)
            content = await turn.channel.fetch(self._request.content)
        if size and thread.state is None:
            await thread.load()
        return content

    async def _restore_files(self, last: Request, content: Content) -> None:
        """Brings back the files of the run so far. `last` is the latest turn known to be in it."""
        request, thread = self._request, self._thread
        self._began = thread.marks.get(BEGAN, last.turn_id)
        await self._outbox.load(thread.config)
        if self._began == request.turn_id:
            return
        uploads = [*await self._files.uploads_since(self._began), (request, content.files)]
        whole = replace(content, files=[file for _, files in uploads for file in files])
        running_task.set(self._task(request, whole))
        self._attached = [
            user_message(self._task(each, Content(files=files)), f"{each.turn_id}-files")
            for each, files in uploads
            if files and each.turn_id != self._began
        ]

    def _task(self, request: Request, content: Content) -> Task:
        return Task.of(request, content, files_by_reference=self._settings.files == "reference")

    async def _resume(self) -> Outcome:
        """Goes on from the checkpoint of an earlier attempt at this turn."""
        thread = self._thread
        if thread.ended_as:  # the attempt died before it could store why
            lost = outcomes.failed("It went down before it could say why.")
            return outcomes.canceled() if thread.ended_as == "canceled" else lost
        await thread.check_resumable()
        thread.mark(thread.marks[LAST_EARLIER_MESSAGE])
        pending = thread.pending()
        if thread.state and pending and pending[0].id == BREAKPOINT:
            return ask([with_review(self._graph, pending[0], thread.state.values)])
        return await self._execute(None)

    async def _begin(self) -> Outcome:
        given, self._earlier = await first_input(self._agent, self._thread, self._request)
        with inputs.naming_missing_fields(self._graph, given):
            return await self._execute(given)

    async def _answer(self, asked: Outcome, pending: list[Question], reply: Content) -> Outcome:
        """Answers only what was `asked`: a dead attempt may have reached the next question."""
        thread = self._thread
        # With nothing pending, go back a step: what an earlier attempt wrote is this turn's work.
        values = (
            thread.state.values if thread.state and pending else await thread.values_before_step()
        )
        self._earlier, self._asked = messages_in(values), asked
        given = read_answers(asked.questions, reply)
        if not given or (has_only_files(reply) and approves_any(asked, given)):
            return ask_again(asked, "That is not a clear answer, so nothing has been done.")
        if not answers.may_approve(self._request, asked) and approves_any(asked, given):
            return ask_again(asked, answers.ASK_THE_USER)
        thread.mark(self._earlier[-1].id if self._earlier else None)
        if given.get(BREAKPOINT) is False:
            return outcomes.canceled(_STOPPED)
        if BREAKPOINT in given and pending and pending[0].id == BREAKPOINT:
            return await self._resume_breakpoint(asked, given[BREAKPOINT])
        # Compare values too: early releases of LangGraph give all of a node's questions one id.
        seen = [(q.id, q.value) for q in asked.questions if q.id in given and q.id != BREAKPOINT]
        due = {q.id: given[q.id] for q in pending if (q.id, q.value) in seen}
        outcome = await (self._resume_with(asked, due) if due else self._execute(None))
        # If a dead attempt took a node past its question and on to a subgraph's, the node's answer
        # was not stored, and so it has asked again.
        unused = given.keys() - {q.id for q in pending}
        if unused and outcome.questions and (again := unused & await thread.last_raised()):
            return await self._resume_with(asked, {key: given[key] for key in again})
        return outcome

    async def _resume_with(self, asked: Outcome, due: dict[str, Any]) -> Outcome:
        """A node that raises on its answer keeps its question open, for another answer."""
        try:
            return await self._execute(Command(resume=due))
        except Exception as error:
            problem = explain_misfit(error)
            pending = await self._thread.pending_now() if problem else []
            open_ids = {question.id for question in pending}
            still_open = [q for q in asked.questions if q.id in open_ids]
            if not (problem and any(may_misfit(q, due[q.id]) for q in still_open if q.id in due)):
                raise
            log.warning("A node raised an error on its answer", exc_info=error)
            if any(map(gives_up, due.values())):
                return outcomes.canceled(_STOPPED)
            return ask_again(replace(asked, questions=still_open), problem)

    async def _resume_breakpoint(self, asked: Outcome, answer: Any) -> Outcome:
        """Feedback is for one round: a later yes puts back what its key held before."""
        thread, key = self._thread, asked.questions[0].value.get("feedback", {}).get("key")
        assert thread.state
        before, values = dict(thread.marks.get(BEFORE_FEEDBACK, {})), thread.state.values
        try:
            given = answer if isinstance(answer, dict) else {}
            update = state_update(self._graph, given, self._request.turn_id)
        except TaskError as error:
            return ask_again(asked, str(error))
        if "messages" in update:  # feedback, which the very next node may show to a model
            stored = stored_messages(values)
            attached = [
                each for each in as_declared(self._graph, self._attached) if each not in stored
            ]
            update["messages"] = [*attached, *update["messages"]]
        if "messages" in update and shape.overwrites_messages(self._graph):
            update["messages"] = [*stored_messages(values), *update["messages"]]
        elif key in update and key != "messages":
            before.setdefault(key, [values[key]] if key in values else [])
        elif key in before:
            if held := before.pop(key):
                update[key] = held[0]
            else:
                thread.saver.omit([key])
        thread.saver.stamp[BEFORE_FEEDBACK] = before
        return await self._execute(Command(update=update) if update else None)

    # The run itself.

    async def _execute(self, given: Any) -> Outcome:
        self._has_run = True
        thread, graph = self._thread, self._graph
        results, handover = self._start_results(given), self._start_handover(given)
        thread.saver.stamp[BEGAN] = self._began
        ending_steps.set(self._answer_files(handover))
        streams = self._turn.channel.streams
        run = GraphRun(
            self._policy, self._activity, self._text, self._added, results.note, streams=streams
        )
        config = _with_user(thread.config, self._turn) | {"run_name": self._agent.name}
        await run.follow(graph, given, config, self._context)

        values, added = run.values, self._added(run.values)
        may_be_paused = run.was_interrupted or has_breakpoints(graph)
        if may_be_paused and (pending := await thread.pending_now()):
            await self._outbox.pause(thread.config)
            pending = [with_review(graph, each, run.last_update or values) for each in pending]
            added += self._added(run.paused_values) if run.paused_values else []
            return outputs.question(partial(handover.ask, pending), values, added, results)
        content = await outputs.answer(self._agent, values, added, results, self._settings)
        outcome = self._with_sent_files(Outcome("completed", content))
        answer = outputs.checked(outcome.content, added, self._models)
        said = run.speech.said(added) if self._policy.shows_chat else []
        return replace(outcome, content=self._with_earlier_words(answer, said))

    def _start_handover(self, given: Any) -> Handover:
        thread = self._thread
        due: Any = (isinstance(given, Command) and given.resume) or {}
        is_new_code = bool(due) and thread.may_ask_otherwise
        handover = Handover(self._graph, self._asked, due, is_new_code=is_new_code)

        def check_that_it_asked() -> None:
            if not handover.has_reached_all:
                raise thread.unasked()

        thread.saver.on_interrupt = handover
        thread.saver.after_step = check_that_it_asked if is_new_code else None
        return handover

    def _answer_files(self, handover: Handover) -> AnswerFiles | None:
        if not self._attached:
            return None
        reply = self._request.content
        is_consent = bool(reply.data) or consent(reply.text) is not None
        return AnswerFiles(self._graph, self._attached, handover.askers, is_consent=is_consent)

    def _start_results(self, given: Any) -> Results:
        thread, goes_on = self._thread, given is None or isinstance(given, Command)
        results = Results(self._agent, thread.marks.get(STALE) if goes_on else None)
        if results.is_needed:
            is_new_turn = not (thread.is_ours and STALE in thread.marks)
            results.start(thread.state and thread.state.values, given, is_new_turn=is_new_turn)
            thread.saver.stamp[STALE] = results.stale
        return results

    def _with_sent_files(self, outcome: Outcome) -> Outcome:
        content, sent = outcome.content, self._outbox.files
        if not sent or outcome.state not in ("completed", "input-required"):
            return outcome
        files = sent + [file for file in content.files if file not in sent]
        is_silent = content.text == outputs.NO_ANSWER
        text = ", ".join(file.name for file in files) if is_silent else content.text
        return replace(outcome, content=replace(content, text=text, files=files))

    def _with_earlier_words(self, answer: Content, said: list[str]) -> Content:
        """Streams what was `said` before the answer. A calling agent gets it in the answer."""
        request = self._request
        earlier = [text for text in said if text.strip() not in answer.text]
        is_called = request.parent_task_id or "callDepth" in request.metadata
        if self._turn.channel.streams:
            for text in earlier:
                self._text.say(text)
        elif is_called and "node" not in request.route:
            return replace(answer, text="\n\n".join((*earlier, answer.text)))
        return answer

    def _added(self, values: Any) -> list[BaseMessage]:
        """The messages that this turn has added to the history."""
        messages, earlier = messages_in(values), self._earlier
        last_earlier = self._thread.saver.stamp[LAST_EARLIER_MESSAGE]
        # Cut off the earlier history as a prefix, which works for messages without ids too. A graph
        # that replaces its list may have written the same words again, so that case is left out.
        replaced = shape.overwrites_messages(self._graph) and len(messages) == len(earlier)
        begun = last_earlier == self._request.turn_id
        if earlier and not (begun and replaced) and continues(messages, earlier):
            messages = messages[len(earlier) :]
        return added_since(messages, {last_earlier, *(message.id for message in earlier)})


def _with_user_message(outcome: Outcome, request: Request) -> Outcome:
    """Notes which message of a calling model's user has led to a question, unless that is known."""
    if not outcome.questions:
        return outcome
    return replace(outcome, pause=Pause(user_message=answers.user_message(request)) | outcome.pause)


def _with_user(config: RunnableConfig, turn: ActiveTurn) -> RunnableConfig:
    """Shows a graph its user, as LangGraph's Agent Server does.

    The user is an object, since LangGraph copies each plain value into its checkpoints.
    """
    if (identity := turn.request.identity) is None:
        return config
    user = user_of(turn)
    added = {
        "langgraph_auth_user": user,
        "langgraph_auth_user_id": user.identity,
        "langgraph_auth_permissions": user.permissions,
    }
    metadata = config.get("metadata", {}) | identity.metadata
    return {**config, "configurable": config["configurable"] | added, "metadata": metadata}
