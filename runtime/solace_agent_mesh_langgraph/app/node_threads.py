"""The threads in which sync nodes run.

Python cannot stop a thread whose task has ended. So each turn gets a bounded number of threads,
and the agent fails its probes once too many ended turns have left threads stuck.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, TypeVar

from langchain_core.runnables.config import var_child_runnable_config

from ..engine.turn import ActiveTurn, Fence, active_fence, active_turn
from ..errors import SetupError

log = logging.getLogger(__name__)

T = TypeVar("T")

NAME = "graph-node"
SPARE_THREADS = 32
UNBOUNDED_TURNS = 1024
# A turn gets many threads at once, or few while the process is crowded with busy or stuck threads.
MANY_THREADS, FEW_THREADS, CROWDED_THREADS = 64, 4, 512
# The probes fail once so many turns have left threads stuck. Where nothing heeds them, the agent
# exits at the second number. Turns count, not threads, so that no fan-out can do either.
UNHEALTHY_STUCK, FATAL_STUCK = 256, 1024
_ADVICE = "Give the calls in sync nodes and tools a timeout, or make them async."


@dataclass(eq=False)
class _NodeJob:
    work: Callable[[], Any]
    parent: "Future[Any] | None"  # of the job from whose thread this one was asked for
    future: Future[Any] = field(default_factory=Future)
    has_waited: bool = False


@dataclass
class _NodeJobs:
    """The jobs of one attempt at a turn, by their futures."""

    turn: ActiveTurn
    fence: Fence
    running: dict[Future[Any], _NodeJob] = field(default_factory=dict)
    queued: dict[Future[Any], _NodeJob] = field(default_factory=dict)
    # The queued ones that have a parent, by that parent.
    nested: dict[Future[Any], dict[Future[Any], _NodeJob]] = field(default_factory=dict)

    def enqueue(self, job: _NodeJob) -> None:
        job.has_waited, self.queued[job.future] = True, job
        if job.parent:
            self.nested.setdefault(job.parent, {})[job.future] = job

    def dequeue(self, future: Future[Any]) -> None:
        if (job := self.queued.pop(future, None)) and job.parent:
            del self.nested[job.parent][future]
            if not self.nested[job.parent]:
                del self.nested[job.parent]

    def next(self, limit: int) -> _NodeJob | None:
        """The job to start. Each running job gets one child over the limit: it may wait for it."""
        if len(self.running) < limit:
            return next(iter(self.queued.values()), None)
        served = {job.parent for job in self.running.values()}
        parents = (each for each in self.running if each in self.nested and each not in served)
        return next((job for each in parents for job in self.nested[each].values()), None)


_parent: ContextVar[Future[Any]] = ContextVar("parent_job")


class NodeThreads(ThreadPoolExecutor):
    """The loop's default executor. A turn's nodes wait only for that turn's other nodes."""

    def __init__(self, slots: int) -> None:
        # Allow for turns that hold threads but no slot: they wait for a peer, or are stuck.
        turns = (slots or UNBOUNDED_TURNS) + UNBOUNDED_TURNS + FATAL_STUCK
        super().__init__(turns * FEW_THREADS + CROWDED_THREADS + SPARE_THREADS, NAME)
        self._jobs: dict[Fence, _NodeJobs] = {}
        self._busy = 0
        self._lock = threading.Lock()
        self._exhausted = asyncio.Event()

    @property
    def stuck(self) -> int:
        """How many threads still work for a turn that has ended."""
        return sum(self._stuck_by_turn())

    @property
    def healthy(self) -> bool:
        return len(self._stuck_by_turn()) < UNHEALTHY_STUCK

    def submit(self, work: Callable[..., T], /, *args: Any, **options: Any) -> Future[T]:
        if not ((turn := active_turn.get(None)) and turn.is_running):
            return super().submit(work, *args, **options)
        fence = active_fence.get()
        job = _NodeJob(partial(work, *args, **options), _parent.get(None))
        # Make this job the parent of what it submits. LangChain and `asyncio.to_thread` both hand
        # over `partial(context.run, ...)`, so the job's context can be reached.
        if isinstance(context := getattr(getattr(work, "func", None), "__self__", None), Context):
            context.run(_parent.set, job.future)
        # The runtime's own work, such as storing a checkpoint, never waits behind a fan-out.
        is_in_node = var_child_runnable_config.get() is not None
        with self._lock:
            jobs = self._jobs.setdefault(fence, _NodeJobs(turn, fence))
            if is_in_node and len(jobs.running) >= self._limit:
                job.future.add_done_callback(partial(self._forget, jobs))
                jobs.enqueue(job)
                self._start_queued(jobs)
            else:
                self._start(jobs, job)
        return job.future

    @contextmanager
    def observe(self, turn: ActiveTurn) -> Iterator[None]:
        """Warns of a turn that ends with a thread still running."""
        yield
        has_completed = turn.outcome and turn.outcome.state == "completed"
        if not has_completed and any(jobs.turn is turn for jobs in self._jobs.copy().values()):
            stuck = len(self._stuck_by_turn())
            level = logging.WARNING if stuck < UNHEALTHY_STUCK else logging.ERROR
            text = "A sync node runs on after its task. Such tasks: %d; the probes fail at %d. %s"
            log.log(level, text, stuck, UNHEALTHY_STUCK, _ADVICE)
            if stuck >= FATAL_STUCK:
                self._exhausted.set()

    async def failed(self) -> NoReturn:
        await self._exhausted.wait()
        raise SetupError(f"Exiting, since {FATAL_STUCK} tasks have left threads stuck. {_ADVICE}")

    @property
    def _limit(self) -> int:
        return MANY_THREADS if self._busy < CROWDED_THREADS else FEW_THREADS

    def _stuck_by_turn(self) -> list[int]:
        return [
            len(jobs.running) for jobs in self._jobs.copy().values() if not jobs.turn.is_running
        ]

    def _start_queued(self, jobs: _NodeJobs) -> None:
        while job := jobs.next(self._limit):
            jobs.dequeue(job.future)
            self._start(jobs, job)

    def _start(self, jobs: _NodeJobs, job: _NodeJob) -> None:
        jobs.running[job.future] = job
        self._busy += 1
        super().submit(self._run, jobs, job)

    def _run(self, jobs: _NodeJobs, job: _NodeJob) -> None:
        if not job.future.set_running_or_notify_cancel():
            return self._end(jobs, job)
        try:
            try:
                if job.has_waited:  # check again, since the turn may have ended meanwhile
                    jobs.fence.check_step()
                result = job.work()
            finally:
                self._end(jobs, job)  # before the result, or the turn could count it as stuck
        except BaseException as error:
            job.future.set_exception(error)
        else:
            job.future.set_result(result)

    def _end(self, jobs: _NodeJobs, job: _NodeJob) -> None:
        with self._lock:
            del jobs.running[job.future]
            self._busy -= 1
            self._start_queued(jobs)
            if not jobs.running:
                del self._jobs[jobs.fence]

    def _forget(self, jobs: _NodeJobs, future: Future[Any]) -> None:
        """Lets go of a job that was cancelled in the queue, which stuck threads may never reach."""
        with self._lock:
            jobs.dequeue(future)
