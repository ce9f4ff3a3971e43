"""The conversations that memory storage holds, and which of them go when it is full."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from ...tasks import PeerContext, PushConfig, Request, TurnRecord
from ..codec import decode_turn, encode_fields, encode_request
from .saver import Checkpoints

logger = logging.getLogger(__name__)

TURNS_PER_CONVERSATION = 1000
# What Python spends on objects and indexes around the encoded records, in bytes.
_PER_CONVERSATION = 1500
_PER_TURN = 900
_PER_SETTING = 500


@dataclass(slots=True, eq=False)
class Thread:
    id: str
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    size: int = 0
    begun: "Record | None" = None  # the turn that has run and not ended


@dataclass(slots=True, eq=False)
class Conversation:
    key: str
    user_id: str
    threads: dict[str, Thread] = field(default_factory=dict)
    unfinished: set["Record"] = field(default_factory=set)
    finished: OrderedDict["Record", None] = field(default_factory=OrderedDict)
    paused: dict[str, "Record"] = field(default_factory=dict)  # by thread
    push_configs: dict[str, dict[str, PushConfig]] = field(default_factory=dict)  # by task
    peers: dict[PeerContext, None] = field(default_factory=dict)
    turns_size: int = 0
    size: int = 0
    used_at: float = 0


@dataclass(slots=True, eq=False)
class Record:
    turn_id: str
    task_id: str
    origin: str
    conversation: Conversation
    thread: str
    request: bytes
    changed_at: float
    number: int = field(default_factory=count().__next__)  # in order of arrival
    outcome: bytes | None = None
    state: str = "submitted"
    attempts: int = 0
    accepted: bool = False
    canceled: bool = False

    def turn(self) -> TurnRecord:
        return decode_turn(self.request, self.outcome, self.attempts)

    def size(self) -> int:
        return _PER_TURN + len(self.task_id) + len(self.request) + len(self.outcome or b"")


class Records:
    def __init__(self, limit: int) -> None:
        self.size = 0
        self.turns: dict[str, Record] = {}
        self.unfinished: dict[str, Record] = {}
        self.by_task: dict[str, dict[str, Record]] = {}
        self.conversations: dict[str, Conversation] = {}
        self.by_user: dict[str, set[Conversation]] = {}
        self.limit = limit
        self.store_size: Callable[[], int] = lambda: 0  # which counts towards the limit too
        # Least recently used first. A conversation with an unfinished turn is in neither.
        self._idle: OrderedDict[str, Conversation] = OrderedDict()
        self._paused: OrderedDict[str, Conversation] = OrderedDict()
        self._has_warned = False

    def add(self, request: Request) -> Record:
        encoded = encode_request(request)
        conversation = self._use(request)
        record = Record(
            request.turn_id,
            request.task_id,
            request.origin,
            conversation,
            request.thread,
            encoded,
            request.sent_at,
        )
        self.turns[record.turn_id] = self.unfinished[record.turn_id] = record
        self.by_task.setdefault(record.task_id, {})[record.turn_id] = record
        conversation.unfinished.add(record)
        return record

    def set_push_configs(self, task: Request, configs: dict[str, PushConfig]) -> None:
        conversation = self._use(task)
        self._drop_push_configs(conversation, task.task_id)
        if configs:
            conversation.push_configs[task.task_id] = configs
        self.grow(conversation, sum(map(_setting_size, configs.values())))
        self._make_room(conversation)

    def add_peer_context(self, request: Request, peer: PeerContext) -> None:
        conversation = self._use(request)
        if peer not in conversation.peers:
            conversation.peers[peer] = None
            self.grow(conversation, _setting_size(peer))
        self._make_room(conversation)

    def grow(self, conversation: Conversation, size: int) -> None:
        conversation.size += size
        self.size += size

    def file(self, record: Record) -> None:
        """Counts a turn that has just ended, and makes room for it."""
        conversation = record.conversation
        del self.unfinished[record.turn_id]
        conversation.unfinished.remove(record)
        conversation.finished[record] = None
        conversation.turns_size += record.size()
        self.grow(conversation, record.size())
        self._trim(conversation)
        self._make_room(conversation)

    async def expire(self, seconds: float) -> None:
        cutoff = time.time() - seconds
        for queue in (self._idle, self._paused):
            while queue and (oldest := next(iter(queue.values()))).used_at < cutoff:
                self.remove(oldest)

    def remove(self, conversation: Conversation) -> None:
        for record in (*conversation.finished, *conversation.unfinished):
            self._forget(record)
        # Breaks the cycles, so that the memory is free now and not at the next collection.
        conversation.finished.clear()
        conversation.paused.clear()
        del self.conversations[conversation.key]
        self._idle.pop(conversation.key, None)
        self._paused.pop(conversation.key, None)
        self.by_user[conversation.user_id].remove(conversation)
        if not self.by_user[conversation.user_id]:
            del self.by_user[conversation.user_id]
        self.size -= conversation.size

    def _use(self, request: Request) -> Conversation:
        """The request's conversation, which nothing removes until `_make_room` is called for it."""
        key = request.conversation
        conversation = self.conversations.get(key)
        if conversation is None:
            conversation = self.conversations[key] = Conversation(key, request.user_id)
            self.by_user.setdefault(request.user_id, set()).add(conversation)
            self.grow(conversation, _PER_CONVERSATION + len(key) + len(request.user_id))
        self._idle.pop(key, None)
        self._paused.pop(key, None)
        return conversation

    def _make_room(self, conversation: Conversation) -> None:
        if not conversation.unfinished:
            conversation.used_at = time.time()
            (self._paused if conversation.paused else self._idle)[conversation.key] = conversation
            if conversation.size > self.limit:  # dropping all the others would not make it fit
                self._evict(conversation)
        while self.size + self.store_size() > self.limit and (queue := self._idle or self._paused):
            self._evict(next(iter(queue.values())))

    def _drop_push_configs(self, conversation: Conversation, task_id: str) -> None:
        configs = conversation.push_configs.pop(task_id, {})
        self.grow(conversation, -sum(map(_setting_size, configs.values())))

    def _trim(self, conversation: Conversation) -> None:
        """Forgets an endless conversation's oldest turns. Its graph state stays whole."""
        finished = conversation.finished
        for _ in range(len(finished) - 1):
            if (
                len(finished) <= TURNS_PER_CONVERSATION
                and conversation.turns_size <= self.limit / 8
            ):
                return
            oldest = next(iter(finished))
            if conversation.paused.get(oldest.thread) is oldest:
                finished.move_to_end(oldest)
                continue
            del finished[oldest]
            self._forget(oldest)
            conversation.turns_size -= oldest.size()
            self.grow(conversation, -oldest.size())
            if oldest.task_id not in self.by_task:
                self._drop_push_configs(conversation, oldest.task_id)

    def _forget(self, record: Record) -> None:
        del self.turns[record.turn_id]
        self.unfinished.pop(record.turn_id, None)
        del self.by_task[record.task_id][record.turn_id]
        if not self.by_task[record.task_id]:
            del self.by_task[record.task_id]

    def _evict(self, conversation: Conversation) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Memory storage is full, so the least recently used conversations are forgotten. "
                "Raise SAM_MEMORY_LIMIT_MB, or set SAM_DATABASE_URL to keep them all."
            )
        self.remove(conversation)


def _setting_size(setting: PushConfig | PeerContext) -> int:
    return _PER_SETTING + len(encode_fields(setting))
