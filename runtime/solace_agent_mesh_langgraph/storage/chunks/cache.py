"""What a replica remembers between turns, so that it neither fetches nor serialises it again."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

from .format import Link

T = TypeVar("T")

CACHE_BYTES = 32 * 2**20
_PER_ENTRY = 400  # what Python spends on objects around the bytes


class LruCache(Generic[T]):
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 0
        self._lock = threading.Lock()  # large values are split in other threads
        self._entries: OrderedDict[bytes, tuple[T, int]] = OrderedDict()

    def get(self, key: bytes) -> T | None:
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                return entry[0]
        return None

    def put(self, key: bytes, value: T, size: int = 0) -> None:
        if size > self._limit / 16:  # one file would push out many conversations
            return
        with self._lock:
            self._size += size + _PER_ENTRY - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, size + _PER_ENTRY
            while self._size > self._limit:
                self._size -= self._entries.popitem(last=False)[1][1]


class ChunkCache:
    """Both tables are keyed by content, so neither goes stale. Neither says what is stored."""

    def __init__(self, limit: int | None = None) -> None:
        limit = limit or CACHE_BYTES
        self.parts = LruCache[list[bytes]](limit * 3 // 4)  # by the chunk's link
        self.links = LruCache[Link](limit // 4)  # by a digest of what the chunk was made from
