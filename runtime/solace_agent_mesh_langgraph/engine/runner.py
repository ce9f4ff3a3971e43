"""Takes a leased turn to its outcome, whatever the graph does."""

import asyncio
import logging
from dataclasses import replace

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.types import Durability

from ..agent.definition import Agent
from ..errors import TaskError
from ..settings.service import EngineSettings
from ..storage.contract import Lease, LeaseLost, TaskStorage
from ..tasks import Content, Outcome, Question, Request, key_segment
from .events import Began
from .run import Run, Stopped, active_run
from .saver import ThreadSaver
from .turn import GraphTurn

log = logging.getLogger(__name__)

UNWIND_SECONDS = 0.5  # how long a stopped graph may take to clean up


def failure(reason: str) -> Outcome:
    """A calling model sees only the text, so the text itself says that the task failed."""
    return Outcome("failed", Content(f"The task failed. {reason}"))


def stopped(reason: str | None) -> Outcome:
    if reason == "shutdown":
        return failure("The agent shut down before it could finish. Please send it again.")
    return Outcome("canceled", Content("The task was canceled."))


class Runner:
    def __init__(
        self, agent: Agent, store: TaskStorage, settings: EngineSettings, scope: str
    ) -> None:
        self._agent, self._store, self._settings = agent, store, settings
        own = agent.graph.checkpointer
        self._own = own if isinstance(own, BaseCheckpointSaver) else None
        self._own_prefix = f"{key_segment(scope.strip('/'))}/{key_segment(agent.name)}"
        # Nothing resumes from memory after a crash, so one checkpoint a turn is enough there.
        self._durability: Durability = "sync" if store.durable or self._own else "exit"

    async def run(self, run: Run, lease: Lease) -> Outcome | None:
        """None if the turn was handed back. Raises `LeaseLost`."""
        run.request = lease.turn.request
        saver = self._saver(run, lease)
        turn = GraphTurn(
            self._agent,
            run,
            saver,
            durability=self._durability,
            show_tool_data=self._settings.show_tool_data,
        )
        run.begin_turn(lease.turn.attempts)
        try:
            outcome = await self._attempt(run, lease, turn)
            saver.revoke()
            turn.text.end_step()
            turn.text.flush()
            if outcome is None:
                await lease.release()
                return None
            if outcome.state in ("failed", "canceled") and turn.touched:
                await self._close(turn, self._saver(run, lease), outcome)
            outcome = await self._pack(run, replace(outcome, usage=turn.activity.usage))
            await lease.finish(outcome)
            if run.caller.streams and outcome.state in ("completed", "input-required"):
                turn.text.say(outcome.content.text)
        finally:
            turn.text.flush()
            run.end_turn()
        if run.request.branch and outcome.state != "input-required":
            await self.forget(run.request.thread)
        return outcome

    async def forget(self, thread: str) -> None:
        """Deletes a thread from the graph's own checkpointer, which storage cannot reach."""
        if self._own:
            try:
                await ThreadSaver(self._own, f"{self._own_prefix}/{thread}").adelete_thread(thread)
            except Exception:
                log.exception("The graph's checkpointer could not delete a thread")

    async def _attempt(self, run: Run, lease: Lease, turn: GraphTurn) -> Outcome | None:
        limit = self._settings.max_attempts
        if run.request.withdraws or run.attempt > limit:
            turn.touched = True
            if run.request.withdraws:
                return stopped("canceled")
            return failure(f"It was started {limit} times, and each time the agent went down.")
        try:
            return await self._supervise(run, lease, turn)
        except Stopped:
            turn.touched = True  # by an earlier attempt, perhaps, even one that was not counted
            return self._after_stop(run)
        except LeaseLost:
            raise
        except TaskError as error:
            return failure(str(error))
        except (Exception, SystemExit) as error:
            return self._crashed(error)

    async def _supervise(self, run: Run, lease: Lease, turn: GraphTurn) -> Outcome:
        """The graph has an asyncio task of its own, so that it can be left behind."""

        def on_stopped(reason: asyncio.Future[str]) -> None:
            if not reason.cancelled():
                run.stop(reason.result())

        if lease.stopped.done():
            on_stopped(lease.stopped)
        lease.stopped.add_done_callback(on_stopped)
        timeout = self._settings.task_timeout
        timer = timeout and asyncio.get_running_loop().call_later(timeout, run.stop, "timeout")
        work = asyncio.create_task(self._work(run, lease, turn))
        try:
            async with run.interruptible():
                await asyncio.wait([work])
            if work.cancelled():
                raise RuntimeError("A node raised asyncio.CancelledError.")
            return work.result()
        finally:
            lease.stopped.remove_done_callback(on_stopped)
            if timer:
                timer.cancel()
            if work.cancel():
                work.add_done_callback(lambda done: done.cancelled() or done.exception())
                await asyncio.wait([work], timeout=UNWIND_SECONDS)

    async def _work(self, run: Run, lease: Lease, turn: GraphTurn) -> Outcome:
        active_run.set(run)
        run.emit(Began())
        request, conversation = run.request, None
        if request.branch:
            conversation = (
                ThreadSaver(self._own, f"{self._own_prefix}/{request.conversation}")
                if self._own
                else ThreadSaver(*self._store.reader(request.conversation))
            )
        return await turn.take(lambda: self._last_asked(request), conversation)

    async def _last_asked(self, request: Request) -> list[Question]:
        for earlier in await self._store.paused(request.conversation):
            if earlier.outcome and earlier.request.thread == request.thread:
                return earlier.outcome.questions
        return []

    def _after_stop(self, run: Run) -> Outcome | None:
        if run.stop_reason == "lost":
            raise LeaseLost
        if run.stop_reason == "timeout":
            log.error("The task ran past SAM_TASK_TIMEOUT_SECONDS")
            return failure(f"It timed out after {self._settings.task_timeout:g} seconds.")
        if run.stop_reason == "shutdown" and run.caller.comes_back:
            return None
        return stopped(run.stop_reason)

    def _crashed(self, error: BaseException) -> Outcome:
        log.error("The graph raised an error", exc_info=error)
        if self._settings.show_errors:
            return failure(f"{type(error).__name__}: {str(error)[:4000]}")
        return failure("The agent ran into an error; its log has the details.")

    async def _close(self, turn: GraphTurn, saver: ThreadSaver, outcome: Outcome) -> None:
        try:
            await turn.close(saver, outcome.state)
        except LeaseLost:
            raise
        except Exception as error:
            log.warning("Could not close the turn's open steps: %s", type(error).__name__)

    async def _pack(self, run: Run, outcome: Outcome) -> Outcome:
        try:
            return await run.caller.pack(outcome)
        except TaskError as error:
            return failure(str(error))
        except Exception as error:
            return self._crashed(error)

    def _saver(self, run: Run, lease: Lease) -> ThreadSaver:
        if self._own:
            return ThreadSaver(self._own, f"{self._own_prefix}/{run.request.thread}")
        return ThreadSaver(lease.checkpointer, lease.thread_id)
