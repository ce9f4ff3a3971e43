"""LangGraph's store in memory. Its `InMemoryStore` searches; this adds expiry and a size limit."""

import json
import logging
import math
import threading
import time
from array import array
from collections import OrderedDict
from copy import deepcopy
from dataclasses import dataclass
from datetime import UTC, datetime

from langgraph.store.base import GetOp, Item, Op, PutOp, Result, SearchOp, ensure_embeddings
from langgraph.store.memory import InMemoryStore

from ... import compat
from ..store import AgentStore, Batch, Config

logger = logging.getLogger(__name__)

Key = tuple[tuple[str, ...], str]

# What Python spends around the text, in bytes.
_PER_ITEM = 1200
_PER_VALUE = 60


@dataclass(slots=True)
class Lifetime:
    size: int
    seconds: float
    expires_at: float


class MemoryStore(AgentStore):
    def __init__(self, config: Config, limit: int) -> None:
        super().__init__(config)
        self.size = 0
        self._limit = limit
        self._inner = InMemoryStore(index={"embed": lambda _: []} if self.index_config else None)
        self._items, self._vectors = compat.tables_of(self._inner)
        self._lifetimes: OrderedDict[Key, Lifetime] = OrderedDict()  # least recently used first
        self._next_expiry = math.inf
        self._lock = threading.Lock()
        self._has_warned = False

    async def _aapply(self, batch: Batch) -> list[Result]:
        return self._apply(batch)

    def _apply(self, batch: Batch) -> list[Result]:
        with self._lock:
            self._expire()
            # As in LangGraph's stores, a batch's reads do not see its writes.
            results = [self._read(op, batch) for op in batch.ops]
            for op in batch.ops:
                if isinstance(op, PutOp):
                    self._write(op, batch)
            return results

    def _read(self, op: Op, batch: Batch) -> Result:
        if isinstance(op, PutOp) or (isinstance(op, GetOp) and op.namespace not in self._items):
            return None
        if self.index_config:
            self._inner.embeddings = ensure_embeddings(batch.embed)
        [result] = self._inner.batch([op])
        if isinstance(op, GetOp | SearchOp):
            for item in result if isinstance(result, list) else [result]:
                if isinstance(item, Item):
                    self._use((item.namespace, item.key), refresh=op.refresh_ttl)
        return deepcopy(result)

    def _write(self, op: PutOp, batch: Batch) -> None:
        key = op.namespace, op.key
        if op.value is None:
            self._remove(key)
            return
        vectors = [array("f", vector) for vector in batch.embed(self.indexed_texts(op))]
        text = json.dumps([key, op.value])
        size = _PER_ITEM + len(text) + _PER_VALUE * text.count(", ") + 4 * sum(map(len, vectors))
        if size > self._limit:
            raise ValueError(
                "This item is too large for the store in memory. Raise SAM_MEMORY_LIMIT_MB, or "
                "set SAM_DATABASE_URL."
            )
        now = datetime.now(UTC)
        earlier = self._remove(key)
        self._items[op.namespace][op.key] = Item(
            value=dict(op.value),
            key=op.key,
            namespace=op.namespace,
            created_at=earlier.created_at if earlier else now,
            updated_at=now,
        )
        self._vectors[op.namespace][op.key] = dict(enumerate(vectors))
        self._lifetimes[key] = Lifetime(size, math.inf if op.ttl is None else op.ttl * 60, 0)
        self._use(key, refresh=True)
        self.size += size
        while self.size > self._limit:
            self._evict()

    def _use(self, key: Key, *, refresh: bool) -> None:
        self._lifetimes.move_to_end(key)
        if refresh:
            lifetime = self._lifetimes[key]
            lifetime.expires_at = time.time() + lifetime.seconds
            self._next_expiry = min(self._next_expiry, lifetime.expires_at)

    def _expire(self) -> None:
        if (now := time.time()) >= self._next_expiry:
            for key in [key for key, each in self._lifetimes.items() if each.expires_at <= now]:
                self._remove(key)
            due = (each.expires_at for each in self._lifetimes.values())
            self._next_expiry = min(due, default=math.inf)

    def _evict(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The store is full, so its least recently used items are forgotten. "
                "Raise SAM_MEMORY_LIMIT_MB, or set SAM_DATABASE_URL to keep them all."
            )
        self._remove(next(iter(self._lifetimes)))

    def _remove(self, key: Key) -> Item | None:
        if key not in self._lifetimes:
            return None
        namespace, name = key
        self.size -= self._lifetimes.pop(key).size
        item: Item = self._items[namespace].pop(name)
        del self._vectors[namespace][name]
        if not self._items[namespace]:
            del self._items[namespace], self._vectors[namespace]
        return item
