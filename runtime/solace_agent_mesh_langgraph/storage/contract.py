"""What the engine needs from storage. A storage serves one agent and sees no other's records."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, NamedTuple, Protocol

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.store.base import BaseStore

from ..errors import TaskError
from ..tasks import CancelOrder, Outcome, PeerContext, PushConfig, Request, TurnRecord

logger = logging.getLogger(__name__)

PAGE_BYTES = 10_000_000


class LeaseLost(Exception):
    """Another replica has the thread, or a failover lost some writes. This lease writes no more."""


class Closed(Exception):
    """Storage was closed while a call waited for the database."""


class StorageFull(TaskError):
    def __init__(self) -> None:
        super().__init__(
            "The disk on which it keeps its conversations is full. Its operator has to make room. "
            "Please send the request again later."
        )


class Lease(Protocol):
    """The sole right to run one turn on its thread. It ends with `finish` or `release`."""

    @property
    def turn(self) -> TurnRecord:
        """The record, with this attempt counted."""

    @property
    def checkpointer(self) -> BaseCheckpointSaver[Any]:
        """Holds the thread under the id `thread_id`. Its writes raise `LeaseLost` when stale."""

    @property
    def thread_id(self) -> str: ...

    @property
    def stopped(self) -> asyncio.Future[str]:
        """Resolves to "canceled" once someone cancels the turn, or "lost" on a takeover."""

    async def finish(self, outcome: Outcome) -> None:
        """Stores the outcome and frees the thread, or raises `LeaseLost`.

        The checkpoints of a branch are deleted, unless the outcome is `input-required`.
        An outcome that cannot be stored raises `TaskError`, and the lease stands. A call that is
        cancelled either stores the outcome or acts as `release`.
        """

    async def release(self) -> None:
        """Leaves the turn unfinished for any replica to take up. The attempt is not counted."""


Record = Literal["request", "outcome"]


class Span(NamedTuple):
    """Where a file's bytes lie in a turn's record."""

    turn_id: str
    record: Record
    start: int
    size: int


class Outline(NamedTuple):
    """A turn without the bytes of its files."""

    turn: TurnRecord  # whose files are empty
    # One for each file. It is None for a file that is only an address.
    uploads: list[Span | None]
    replies: list[Span | None]


class Watch(NamedTuple):
    """Another replica's wish for the events of a turn that this one runs."""

    id: str
    turn_id: str


class Mail(NamedTuple):
    version: str  # changes when a turn of the task ends, its question closes, or it is erased
    batches: list[tuple[str, bytes]]  # of events, each with the id of its turn


class Mailbox(Protocol):
    """Carries events between replicas. Its calls try once, and wait for no database."""

    @property
    def arrived(self) -> asyncio.Event:
        """Set when mail has come, if storage can tell."""

    def on_watches(self, callback: Callable[[set[Watch]], None]) -> None:
        """`callback` gets all current watches, again and again while there are any."""

    async def send(self, watch: Watch, events: bytes) -> bool:
        """False if the events may have been lost."""

    async def receive(self, task_ids: Collection[str]) -> dict[str, Mail] | None:
        """Watches just these tasks. None if that failed; all watches are then made anew."""


class PushConfigs(Protocol):
    async def push_configs(self, task: Request) -> dict[str, PushConfig]:
        """The task's push settings by id, oldest first. `task` is any request to it."""

    async def set_push_config(self, task: Request, config: PushConfig) -> None:
        """Adds a setting, or replaces the one with its id. The task need not be recorded yet."""

    async def delete_push_config(self, task: Request, config_id: str) -> None: ...


class TaskStorage(PushConfigs, Protocol):
    """While the database is away, calls wait for it; callers set their own deadlines."""

    @property
    def durable(self) -> bool:
        """Whether records survive a restart."""

    @property
    def shared(self) -> bool:
        """Whether several replicas can work on the records at once."""

    @property
    def secret(self) -> bytes:
        """Random, and the same for all who share these records. Known once storage is open."""

    @property
    def mailbox(self) -> Mailbox | None:
        """None unless storage is `shared`."""

    @property
    def ready(self) -> bool:
        """Whether the database answers, and holds no work up."""

    @property
    def is_full(self) -> bool:
        """Whether the disk is full. Work that has begun then waits for room, if it needs any."""

    @property
    def is_waiting(self) -> bool:
        """Whether `open` waits for another process, which uses the agent's embedded database."""

    @property
    def connections(self) -> Mapping[str, int]:
        """How many of the pool's connections are "busy" and "idle". Empty if there is no pool."""

    async def open(self, wait: float | None = None) -> None:
        """Waits that many seconds for a database that is away, or by default a few."""

    async def close(self) -> None:
        """Frees all that this replica holds, so that others need not wait for it to expire."""

    def make_store(self, config: Mapping[str, Any]) -> BaseStore:
        """The agent's long-term store, from "store" in langgraph.json. Call it before `open`."""

    async def accept(self, request: Request) -> None:
        """Records a request that no queue would deliver again. A repeat changes nothing.

        Like `claim`, it raises `StorageFull` for a request that there is no room to record.
        """

    async def claim(self, request: Request) -> Lease | TurnRecord | None:
        """Tries once to begin or resume the turn, recording the request if it is new.

        Gives the turn if it already has an outcome, and None while a live replica holds the
        thread. If another turn has begun on the thread and not ended, the lease is for *that* turn.
        A request that is already recorded keeps its recorded form, its branch included.
        """

    async def settle(self, request: Request, outcome: Outcome) -> bool:
        """Gives an outcome to a turn that has never run, recording the request if it is new.

        False, and nothing changes, if the turn has begun or has an outcome.
        """

    async def cancel(self, turn: TurnRecord) -> None:
        """Asks that an unfinished turn be stopped, by whoever holds it now or claims it later."""

    def announcing(self, order: CancelOrder) -> AbstractAsyncContextManager[None]:
        """Shows the order to every replica of the agent, until the block ends."""

    async def cancel_orders(self) -> list[CancelOrder]:
        """The orders that are being announced. Empty if they cannot be read."""

    async def abandoned(self, limit: int, max_bytes: int = 2**62) -> list[Request]:
        """Unfinished turns that no live replica holds or has accepted, oldest first.

        The list ends with the request that takes it to `max_bytes`.
        """

    async def turns(self, task_id: str) -> list[TurnRecord]:
        """The turns of every task with this id, of any user and origin, oldest first."""

    async def outlines(self, conversation: str, since: str | None = None) -> list[Outline]:
        """The conversation's turns, oldest first, or those from the turn with the id `since` on."""

    async def file_bytes(self, span: Span) -> bytes | None:
        """None if the turn has been deleted."""

    async def was_erased(self, request: Request) -> bool:
        """Whether the turn of a lost lease has been deleted. One that a failover lost has not."""

    async def paused(self, conversation: str) -> list[TurnRecord]:
        """The turns that left a thread of the conversation waiting for input, oldest first.

        A thread stops waiting when its next turn finishes. `settle` leaves it waiting.
        """

    async def count_paused(self) -> int:
        """How many threads wait for an answer that has not come."""

    async def stored_bytes(self) -> int:
        """The size of the agent's file, or of the tables that it shares with other agents."""

    async def tasks(
        self,
        origin: str,
        user_id: str,
        *,
        context_id: str | None = None,
        state: str | None = None,
        changed_after: float | None = None,
        offset: int = 0,
        limit: int = 50,
    ) -> tuple[list[TurnRecord], int]:
        """A page of tasks as their last turns, most recently changed first, and their total.

        A turn with no outcome is "submitted" while its `attempts` are 0, then "working". A turn
        changed at its outcome's `ended_at`, or else at its request's `sent_at`; `changed_after`
        includes its own moment. A page ends early once its tasks' records reach `PAGE_BYTES`.
        """

    def reader(self, conversation: str) -> tuple[BaseCheckpointSaver[Any], str]:
        """A checkpointer and thread id that read the conversation's own thread with no lease."""

    async def add_peer_context(self, request: Request, peer: PeerContext) -> None:
        """Notes that a peer has a copy of the request's conversation. A repeat changes nothing."""

    async def erase(self, conversation: str) -> list[PeerContext]:
        """Deletes all of the conversation, branches included. Gives the copies that peers have."""


def counted_periods(changed_after: float | None) -> tuple[float, float, float]:
    """The moment, and the first whole minute and the first whole day from it on.

    Both storages count ended tasks by the minute and by the day. So a total adds up the days, the
    minutes before the first of them, and the few tasks before the first minute.
    """
    moment = max(changed_after or 0.0, 0.0)
    return moment, -(-moment // 60) * 60, -(-moment // 86400) * 86400


def start_retention(
    days: float, expire: Callable[[float], Awaitable[None]]
) -> asyncio.Task[None] | None:
    """Calls `expire` with the greatest age in seconds, now and then at least hourly."""

    async def repeat(seconds: float) -> None:
        while True:
            try:
                await expire(seconds)
            except Exception:
                logger.exception("Could not remove old conversations; will try again")
            await asyncio.sleep(min(max(seconds / 10, 0.1), 3600))

    return asyncio.create_task(repeat(days * 86400), name="retention") if days else None
