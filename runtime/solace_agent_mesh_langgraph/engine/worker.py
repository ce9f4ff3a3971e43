"""Takes a leased turn to its stored outcome, whatever the graph does."""

import asyncio
import logging
from dataclasses import replace
from typing import Any, Protocol

from ..errors import TaskError
from ..settings.serving import EngineSettings
from ..storage.contract import Lease, LeaseLost
from ..tasks import Outcome, State, Steps, Usage
from . import outcomes
from .channel import Began
from .turn import ActiveTurn, Fence, Stopped, active_fence, active_turn

log = logging.getLogger(__name__)

UNWIND_SECONDS = 0.5  # how long a stopped graph may take to clean up


class Execution(Protocol):
    """One attempt at one turn. `graph/` provides it, so that the engine need not know LangGraph."""

    steps: Steps  # known after `stop`

    @property
    def usage(self) -> dict[str, Usage]: ...

    async def run(self) -> Outcome:
        """Begins, answers or resumes, as the thread's last checkpoint demands."""

    def stop(self) -> None:
        """Sends the text that is still held back, and refuses the graph's later writes."""

    async def abandon(self, state: State) -> None:
        """Drops the steps and questions still open, so that the next turn starts afresh."""

    def stream_rest(self, text: str) -> None:
        """Streams the part of the final text that the caller has not seen."""


class Executor(Protocol):
    def execution(self, turn: ActiveTurn, lease: Lease) -> Execution: ...

    async def delete_thread(self, thread: str) -> None:
        """Deletes a thread from the graph's own checkpointer, which storage cannot reach."""


class Worker:
    def __init__(self, executor: Executor, settings: EngineSettings) -> None:
        self._executor, self._settings = executor, settings

    async def run(self, turn: ActiveTurn, lease: Lease) -> None:
        """Concludes the turn, unless it is left for another replica. Raises `LeaseLost`."""
        with turn.running(lease.turn):
            try:
                outcome = await self._run_and_store(turn, lease)
            except Exception:
                await lease.release()  # or the conversation would stay locked
                raise
            if outcome is None:
                await lease.release()
                return
        if turn.request.branch and outcome.state != "input-required":
            await self._executor.delete_thread(turn.request.thread)
        # Conclude last. An outage can stall the deletion, and concluded turns get no early reply.
        turn.conclude(outcome)

    async def _run_and_store(self, turn: ActiveTurn, lease: Lease) -> Outcome | None:
        execution = self._executor.execution(turn, lease)
        try:
            outcome = await self._attempt(turn, lease, execution)
        finally:
            execution.stop()
        if outcome is None:
            return None
        try:
            outcome = await _store(outcome, turn, lease, execution)
        except LeaseLost:
            raise
        except Exception as error:
            outcome = await _store(self._failure(error), turn, lease, execution)
        if turn.channel.streams and outcome.state in ("completed", "input-required"):
            execution.stream_rest(outcome.content.text)
        return outcome

    async def _attempt(
        self, turn: ActiveTurn, lease: Lease, execution: Execution
    ) -> Outcome | None:
        if turn.outage.reply:
            return turn.outage.unstored
        if turn.request.withdraws:
            return outcomes.canceled()
        if turn.channel.went_elsewhere:
            return outcomes.canceled("Another copy of the agent took the task over.")
        if turn.attempt > (limit := self._settings.max_attempts):
            return outcomes.failed(f"The task was started {limit} times, and it died each time.")
        if turn.attempt == 1 and turn.on_first_run:
            turn.on_first_run(turn.request)
        try:
            work = await self._supervise(turn, lease, execution)
        except Stopped:
            return self._after_stop(turn)
        if work.cancelled():
            return self._failure(RuntimeError("A node raised asyncio.CancelledError."))
        # Read the error without raising it, since a `BaseException` would end this task too.
        error = work.exception()
        if isinstance(error, LeaseLost):
            raise error
        if error is None:
            return work.result()
        turn.channel.note_error(error)
        return self._failure(error)

    async def _supervise(
        self, turn: ActiveTurn, lease: Lease, execution: Execution
    ) -> asyncio.Task[Outcome]:
        """Runs the graph in its own asyncio task, which can be left behind. Gives that task."""
        fence = Fence()

        async def execute() -> Outcome:
            active_turn.set(turn)
            active_fence.set(fence)
            turn.emit(Began())
            return await execution.run()

        def on_stopped(reason: asyncio.Future[Any]) -> None:
            if not reason.cancelled():
                turn.stop(reason.result())

        if lease.stopped.done():
            on_stopped(lease.stopped)
        lease.stopped.add_done_callback(on_stopped)
        timeout = self._settings.task_timeout
        timer = timeout and asyncio.get_running_loop().call_later(timeout, turn.stop, "timeout")
        work = asyncio.create_task(execute())
        try:
            async with turn.interruptible():
                await asyncio.wait([work])
            return work
        finally:
            lease.stopped.remove_done_callback(on_stopped)
            if timer:
                timer.cancel()
            if not work.done() or work.cancelled() or work.exception():
                await _shut_out(work, fence)

    def _after_stop(self, turn: ActiveTurn) -> Outcome | None:
        match turn.stop_reason:
            case "lost":
                raise LeaseLost
            case "timeout":
                log.error("The task ran past SAM_TASK_TIMEOUT_SECONDS")
                return outcomes.timed_out(self._settings.task_timeout)
            case "shutdown":
                return None if turn.goes_on_elsewhere else outcomes.shut_down()
        return outcomes.canceled()

    def _failure(self, error: BaseException) -> Outcome:
        if isinstance(error, TaskError):
            return outcomes.failed(str(error))
        log.error("The graph raised an error", exc_info=error)
        if self._settings.show_errors:
            return outcomes.failed(f"{type(error).__name__}: {str(error)[:4000]}")
        return outcomes.failed(outcomes.UNEXPLAINED)


async def _shut_out(work: asyncio.Task[Outcome], fence: Fence) -> None:
    fence.stopped.set_result(None)
    try:
        if work.cancel():
            work.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.wait([work], timeout=UNWIND_SECONDS)
    finally:
        fence.is_closed = True


async def _store(outcome: Outcome, turn: ActiveTurn, lease: Lease, execution: Execution) -> Outcome:
    outcome = replace(outcome, usage=execution.usage, steps=execution.steps)
    if outcome.state in ("failed", "canceled"):
        turn.to_store(outcome)
        await execution.abandon(outcome.state)
    prepared = await turn.channel.prepare(outcome)  # which may be a failure in its place
    outcome = turn.to_store(replace(prepared, steps=outcome.steps))
    await lease.finish(outcome)
    return outcome
