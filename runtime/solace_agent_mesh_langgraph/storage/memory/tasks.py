"""Storage for one process. No call awaits anything, so each is atomic and cannot be cut short."""

import asyncio
import secrets
from collections.abc import Mapping
from itertools import islice

from ...settings.service import StorageSettings
from ...tasks import Outcome, PeerContext, PushConfig, Request, TurnRecord, conversation_key
from ..codec import decode_request, encode_outcome
from ..contract import PAGE_BYTES, Lease, LeaseLost
from ..retention import start_retention
from ..store import Config
from .records import Record, Records, Thread
from .saver import MemorySaver
from .store import MemoryStore


class MemoryStorage:
    durable = False
    mailbox = None
    ready = True
    connections: Mapping[str, int] = {}

    def __init__(self, settings: StorageSettings, agent: str) -> None:
        self.secret = secrets.token_bytes()
        self._agent = agent
        self._retention_days = settings.retention_days
        self._retention: asyncio.Task[None] | None = None
        self._records = Records(int(settings.memory_limit_mb * 2**20))
        self._leases: dict[Record, MemoryLease] = {}

    async def open(self, wait: float | None = None) -> None:
        self._retention = start_retention(self._retention_days, self._records.expire)

    async def close(self) -> None:
        if self._retention:
            self._retention.cancel()
        for lease in list(self._leases.values()):
            lease.stop("lost")
            await lease.release()

    def make_store(self, config: Config) -> MemoryStore:
        store = MemoryStore(config, self._records.limit // 2)
        self._records.store_size = lambda: store.size
        return store

    async def accept(self, request: Request) -> None:
        if request.turn_id not in self._records.turns:
            self._records.add(request).accepted = True

    async def claim(self, request: Request) -> Lease | TurnRecord | None:
        known = self._records.turns.get(request.turn_id)
        if known and known.outcome:
            return known.turn()
        asked = known or self._records.add(request)
        threads = asked.conversation.threads
        if asked.thread not in threads:
            threads[asked.thread] = Thread(f"{self._agent}/{asked.thread}")
        thread = threads[asked.thread]
        if thread.begun in self._leases:
            return None
        record = thread.begun = thread.begun or asked
        record.attempts += 1
        record.state, record.accepted = "working", False
        if record is not asked or known:
            request = decode_request(record.request)
        turn = TurnRecord(request, attempts=record.attempts)
        return MemoryLease(self._records, self._leases, thread, record, turn)

    async def settle(self, request: Request, outcome: Outcome) -> bool:
        encoded = encode_outcome(outcome)
        record = self._records.turns.get(request.turn_id) or self._records.add(request)
        if record.outcome or _begun(record) is record:
            return False
        record.outcome, record.state, record.changed_at = encoded, outcome.state, outcome.ended_at
        self._records.file(record)
        return True

    async def cancel(self, turn: TurnRecord) -> None:
        if record := self._records.unfinished.get(turn.request.turn_id):
            record.canceled = True
            if lease := self._leases.get(record):
                lease.stop("canceled")

    async def abandoned(self, limit: int, max_bytes: int = 2**62) -> list[Request]:
        unheld = (
            record
            for record in self._records.unfinished.values()
            if not record.accepted and _begun(record) not in self._leases
        )
        found = []
        for record in islice(unheld, limit):
            found.append(decode_request(record.request))
            if (max_bytes := max_bytes - len(record.request)) <= 0:
                break
        return found

    async def turns(self, task_id: str) -> list[TurnRecord]:
        return [record.turn() for record in self._records.by_task.get(task_id, {}).values()]

    async def paused(self, conversation: str) -> list[TurnRecord]:
        found = self._records.conversations.get(conversation)
        return [record.turn() for record in found.paused.values()] if found else []

    async def count_paused(self) -> int:
        answered = {record.thread for record in self._records.unfinished.values()}
        conversations = self._records.conversations.values()
        return sum(thread not in answered for each in conversations for thread in each.paused)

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
        if context_id is None:
            conversations = self._records.by_user.get(user_id, set())
        else:
            found = self._records.conversations.get(conversation_key(user_id, context_id))
            conversations = {found} if found else set()
        last: dict[tuple[str, str], Record] = {}
        for conversation in conversations:
            for record in (*conversation.finished, *conversation.unfinished):
                task = (conversation.key, record.task_id)
                if record.origin == origin and record.number >= last.get(task, record).number:
                    last[task] = record
        matches = [
            record
            for record in last.values()
            if state in (None, record.state)
            and (changed_after is None or record.changed_at >= changed_after)
        ]
        matches.sort(key=lambda record: (record.changed_at, record.number), reverse=True)
        page, size = [], 0
        for record in matches[offset : offset + limit]:
            page.append(record.turn())
            size += sum(each.size() for each in self._records.by_task[record.task_id].values())
            if size >= PAGE_BYTES:
                break
        return page, len(matches)

    def reader(self, conversation: str) -> tuple[MemorySaver, str]:
        found = self._records.conversations.get(conversation)
        thread = (found and found.threads.get(conversation)) or Thread(conversation)
        return MemorySaver(thread.checkpoints, _read_only), thread.id

    async def push_configs(self, task: Request) -> dict[str, PushConfig]:
        found = self._records.conversations.get(task.conversation)
        return dict(found.push_configs.get(task.task_id, {})) if found else {}

    async def set_push_config(self, task: Request, config: PushConfig) -> None:
        configs = await self.push_configs(task) | {config.id: config}
        self._records.set_push_configs(task, configs)

    async def delete_push_config(self, task: Request, config_id: str) -> None:
        configs = await self.push_configs(task)
        if configs.pop(config_id, None):
            self._records.set_push_configs(task, configs)

    async def add_peer_context(self, request: Request, peer: PeerContext) -> None:
        self._records.add_peer_context(request, peer)

    async def erase(self, conversation: str) -> list[PeerContext]:
        found = self._records.conversations.get(conversation)
        if found is None:
            return []
        for record in found.unfinished:
            if lease := self._leases.pop(record, None):
                lease.stop("lost")
        self._records.remove(found)
        return list(found.peers)


class MemoryLease:
    def __init__(
        self,
        records: Records,
        leases: "dict[Record, MemoryLease]",
        thread: Thread,
        record: Record,
        turn: TurnRecord,
    ) -> None:
        self._records, self._leases, self._thread, self._record = records, leases, thread, record
        self.turn = turn
        self.thread_id = thread.id
        self.stopped: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        leases[record] = self
        if record.canceled:
            self.stop("canceled")

    @property
    def checkpointer(self) -> MemorySaver:
        # Not kept: it refers to the lease, and a cycle would outlive the turn.
        return MemorySaver(self._thread.checkpoints, self._fence)

    def stop(self, reason: str) -> None:
        if not self.stopped.done():
            self.stopped.set_result(reason)

    async def finish(self, outcome: Outcome) -> None:
        self._fence()
        record, thread, conversation = self._record, self._thread, self._record.conversation
        record.outcome = encode_outcome(outcome)
        record.state, record.changed_at = outcome.state, outcome.ended_at
        del self._leases[record]
        thread.begun = None
        conversation.paused.pop(record.thread, None)
        if outcome.state == "input-required":
            conversation.paused[record.thread] = record
        elif self.turn.request.branch:
            del conversation.threads[record.thread]
        size = 0
        if record.thread in conversation.threads:
            thread.checkpoints.prune(thread.id)
            size = thread.checkpoints.size()
        self._records.grow(conversation, size - thread.size)
        thread.size = size
        self._records.file(record)

    async def release(self) -> None:
        if self._leases.get(self._record) is self:
            del self._leases[self._record]
            self._record.attempts -= 1
            self._record.state = "working" if self._record.attempts else "submitted"

    def _fence(self) -> None:
        if self._leases.get(self._record) is not self:
            raise LeaseLost(self.thread_id)


def _read_only() -> None:
    raise LeaseLost


def _begun(record: Record) -> Record | None:
    """The unfinished turn that has run on this record's thread."""
    thread = record.conversation.threads.get(record.thread)
    return thread.begun if thread else None
