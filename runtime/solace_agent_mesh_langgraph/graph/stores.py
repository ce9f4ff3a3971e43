"""Keeps what a graph puts in its own `InMemoryStore`, which would lose it at a restart.

Nodes often use that store through a variable, so the object stays and passes its calls on to
storage. The items that the app put in it at import stay in memory, beneath the stored ones: the
next start puts them again, perhaps changed or under new keys.
"""

import copy
import math
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any, cast

from langgraph.store.base import GetOp, ListNamespacesOp, Op, PutOp, Result, SearchOp
from langgraph.store.memory import InMemoryStore

from ..engine.turn import check_write
from ..storage.contract import TaskStorage
from ..storage.store import AgentStore


class KeptStore:
    def __init__(self, own: InMemoryStore, storage: TaskStorage) -> None:
        """Make it before the storage is opened."""
        # No "dims": an `InMemoryStore` never checks that number, so it is often wrong.
        given = own.index_config
        index = given and {"embed": given.get("embed"), "fields": given.get("fields")}
        self._own, self._initial = own, copy.copy(own)
        self._stored = cast(AgentStore, storage.make_store({"index": index}))
        self._stored.before_write = check_write
        self._has_initial = False

    @asynccontextmanager
    async def in_place(self) -> AsyncIterator[None]:
        """Enter it once the storage is open. Afterwards the graph's store is as it was."""
        if type(self._own) is not InMemoryStore:  # another agent of the process has it already
            yield
            return
        if items := self._initial.search((), limit=sys.maxsize):
            self._has_initial = True
            stored = await self._stored.abatch([GetOp(item.namespace, item.key) for item in items])
            for item, replacement in zip(items, stored, strict=True):
                if replacement:
                    self._initial.delete(item.namespace, item.key)
        methods = {"__slots__": (), "batch": self.batch, "abatch": self.abatch}
        self._own.__class__ = type("InMemoryStore", (InMemoryStore,), methods)
        try:
            yield
        finally:
            self._own.__class__ = InMemoryStore

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        if not self._has_initial:
            return self._stored.batch(ops)
        ops = list(ops)
        stored = self._stored.batch(map(_from_the_first, ops))
        return list(map(_merged, ops, stored, self._initial.batch(map(_for_initial, ops))))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        if not self._has_initial:
            return await self._stored.abatch(ops)
        ops = list(ops)
        stored = await self._stored.abatch(map(_from_the_first, ops))
        return list(map(_merged, ops, stored, await self._initial.abatch(map(_for_initial, ops))))


def _from_the_first(op: Op) -> Op:
    """A page can be cut only from the merged results."""
    if isinstance(op, SearchOp | ListNamespacesOp):
        return op._replace(offset=0, limit=op.offset + op.limit)
    return op


def _for_initial(op: Op) -> Op:
    """A write deletes the initial item that it replaces."""
    return op._replace(value=None) if isinstance(op, PutOp) else _from_the_first(op)


def _merged(op: Op, stored: Any, initial: Any) -> Any:
    match op:
        case SearchOp():
            items = {(item.namespace, item.key): item for item in stored}
            found = stored + [item for item in initial if (item.namespace, item.key) not in items]
            found.sort(key=lambda item: math.inf if item.score is None else -item.score)
        case ListNamespacesOp():
            found = sorted({*stored, *initial})
        case _:
            return stored or initial
    return found[op.offset : op.offset + op.limit]
