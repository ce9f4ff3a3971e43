"""One attempt at a turn: begun, answered or resumed, according to its thread's last checkpoint."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.types import Command

from ..agent.definition import Agent
from ..engine import answers, outcomes
from ..engine.current import ChatFiles, Task, running_files, running_task
from ..engine.turn import ActiveTurn
from ..errors import TaskError
from ..settings.serving import EngineSettings
from ..storage.contract import LeaseLost
from ..tasks import Content, Outcome, Pause, Question, Request, State
from . import inputs, outputs, shape
from .beginning import first_input
from .compat import ending_steps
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
    SMALL_STATE_BYTES,
    added_since,
    as_declared,
    continues,
    messages_in,
    size_of_state,
    stored_messages,
    user_message,
)
from .outbox import Outbox
from .outputs import Results
from .stream.view import CallerView
from .thread import LAST_EARLIER_MESSAGE, GraphChanged, GraphThread
from .user import with_user

log = logging.getLogger(__name__)

# Keys in a checkpoint's metadata.
_STALE = "sam_stale"
_BEGAN = "sam_began"
_BEFORE_FEEDBACK = "sam_before_feedback"

_STOPPED = "Stopped, as you asked."


class GraphExecution:
    def __init__(
        self,
        agent: Agent,
        turn: ActiveTurn,
        thread: GraphThread,
        settings: EngineSettings,
        view: CallerView,
        files: ChatFiles,
        outbox: Outbox,
    ) -> None:
        self._agent, self._graph, self._thread = agent, agent.graph, thread
        self._turn, self._request = turn, turn.request
        self._view, self._settings = view, settings
        self._earlier: list[BaseMessage] = []  # the history before this turn
        self._asked: Outcome | None = None  # the questions that this turn answers
        self._files, self._outbox = files, outbox
        self._began = turn.request.turn_id  # the turn whose message started the graph's run
        self._attached: list[BaseMessage] = []  # the files that came with the run's answers
        self._has_run = False
        self._was_refused = False  # whether it failed before the thread held any of its work

    async def run(self) -> Outcome:
        try:
            return self._with_sent_files(_with_user_message(await self._run(), self._request))
        except GraphChanged:
            raise
        except Exception:
            self._was_refused = not (self._has_run or self._thread.is_ours)
            raise

    def stop(self) -> None:
        self._thread.saver.revoke()
        self._outbox.close()
        self._view.stop()

    async def abandon(self, state: State) -> None:
        try:
            if not self._was_refused:
                await self._thread.abandon(state)
        except LeaseLost:
            raise
        except Exception as error:
            log.warning("Could not close the turn's open steps: %s", type(error).__name__)

    def stream_rest(self, text: str) -> None:
        self._view.stream_rest(text)

    async def _run(self) -> Outcome:
        request, thread = self._request, self._thread
        content = await self._load()
        running_task.set(self._task(request, content))
        self._files.of_this_message = content.files
        running_files.set(self._files)
        if thread.is_ours:
            await self._go_on(request, content)
            return await self._resume()
        asked, pending = await thread.asked(), thread.pending()
        if (asked or pending) and answers.is_new(request):
            await thread.abandon("canceled", as_ours=False)
            await thread.load()
        elif asked and asked.outcome:
            if not answers.is_answer(request, asked):
                return answers.repeat(asked.outcome)
            await thread.check_resumable()
            await self._go_on(asked.request, content)
            return await self._answer(
                _with_user_message(asked.outcome, asked.request), pending, content
            )
        elif pending and thread.in_own_checkpointer:  # which can outlive our records
            await thread.check_resumable()
            await self._go_on(request, content)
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

    async def _go_on(self, last: Request, content: Content) -> None:
        """Brings back the files of the run so far. `last` is the latest turn known to be in it."""
        request, thread = self._request, self._thread
        self._began = thread.marks.get(_BEGAN, last.turn_id)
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

    def _with_sent_files(self, outcome: Outcome) -> Outcome:
        content, sent = outcome.content, self._outbox.files
        if not sent or outcome.state not in ("completed", "input-required"):
            return outcome
        files = sent + [file for file in content.files if file not in sent]
        is_silent = content.text == outputs.NO_ANSWER
        text = ", ".join(file.name for file in files) if is_silent else content.text
        return replace(outcome, content=replace(content, text=text, files=files))

    async def _resume(self) -> Outcome:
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
        """Only what was `asked` is answered: a dead attempt may have reached the next one."""
        thread = self._thread
        # With nothing pending, what an earlier attempt wrote is this turn's own work.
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
        # The id is not enough: early releases of LangGraph give all of a node's questions one.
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
        before, values = dict(thread.marks.get(_BEFORE_FEEDBACK, {})), thread.state.values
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
        thread.saver.stamp[_BEFORE_FEEDBACK] = before
        return await self._execute(Command(update=update) if update else None)

    async def _execute(self, given: Any) -> Outcome:
        self._has_run = True
        thread, graph = self._thread, self._graph
        results, handover = self._start_results(given), self._start_handover(given)
        thread.saver.stamp[_BEGAN] = self._began
        ending_steps.set(self._answer_files(handover))
        run = await self._view.follow(
            graph,
            given,
            with_user(thread.config, self._turn) | {"run_name": self._agent.name},
            results,
            self._added,
            context=thread.context,
            durability="sync",
        )
        values, added = run.values, self._added(run.values)
        may_be_paused = run.was_interrupted or has_breakpoints(graph)
        if may_be_paused and (pending := await thread.pending_now()):
            await self._outbox.pause(thread.config)
            pending = [with_review(graph, each, run.last_update or values) for each in pending]
            added += self._added(run.paused_values) if run.paused_values else []
            outcome = outputs.question(partial(handover.ask, pending), values, added, results)
        else:
            content = await outputs.answer(self._agent, values, added, results, self._settings)
            outcome = self._with_sent_files(Outcome("completed", content))
            outcome = replace(outcome, content=self._view.conclude(outcome.content, run, added))
        return outcome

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
        results = Results(self._agent, thread.marks.get(_STALE) if goes_on else None)
        if results.is_needed:
            is_new_turn = not (thread.is_ours and _STALE in thread.marks)
            results.start(thread.state and thread.state.values, given, is_new_turn=is_new_turn)
            thread.saver.stamp[_STALE] = results.stale
        return results

    def _added(self, values: Any) -> list[BaseMessage]:
        """The messages that this turn has added to the history."""
        messages, earlier = messages_in(values), self._earlier
        last_earlier = self._thread.saver.stamp[LAST_EARLIER_MESSAGE]
        # A prefix shows it for messages without ids too, but a replaced list can look the same.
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
