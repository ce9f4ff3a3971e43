"""The store that a graph's nodes see: fenced, guarded for the user, and kept over a restart."""

import asyncio
import copy
import math
import sys
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, cast

from langgraph.store.base import (
    BaseStore,
    GetOp,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchOp,
)
from langgraph.store.memory import InMemoryStore

from ..auth.user import AccessDenied, User
from ..engine.current import user_of
from ..engine.turn import active_turn, check_write
from ..errors import TaskError
from ..storage.contract import TaskStorage
from ..storage.store import AgentStore, EscapingStore, escape, map_op, unescape

if TYPE_CHECKING:
    from ..auth.handlers import AuthHandlers


class FencedStore:
    """Stands in for a graph's own store, and refuses the writes of an attempt that has stopped."""

    def __init__(self, store: BaseStore) -> None:
        self._store = store

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`, with which a tool checks the store that is injected into it."""
        return type(self._store)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_store"), name)

    def put(self, *args: Any, **options: Any) -> None:
        check_write()
        self._store.put(*args, **options)

    async def aput(self, *args: Any, **options: Any) -> None:
        check_write()
        await self._store.aput(*args, **options)

    def delete(self, *args: Any, **options: Any) -> None:
        check_write()
        self._store.delete(*args, **options)

    async def adelete(self, *args: Any, **options: Any) -> None:
        check_write()
        await self._store.adelete(*args, **options)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return self._store.batch(_checked(ops))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await self._store.abatch(_checked(ops))


def _checked(ops: Iterable[Op]) -> list[Op]:
    ops = list(ops)
    if any(isinstance(op, PutOp) for op in ops):
        check_write()
    return ops


class GuardedStore(EscapingStore):
    """Puts each operation to the project's `@auth.on.store` handlers, which may change it."""

    def __init__(self, store: BaseStore, handlers: "AuthHandlers") -> None:
        self.supports_ttl, self.ttl_config = store.supports_ttl, store.ttl_config
        self._store, self._handlers = store, handlers
        self._loop = asyncio.get_running_loop()

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await self._store.abatch(await self._authorized(ops))

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        authorizing = self._authorized(ops)
        if asyncio._get_running_loop() is not self._loop:
            allowed = asyncio.run_coroutine_threadsafe(authorizing, self._loop).result()
        else:  # a sync call in an async node, which holds up the loop that handlers need
            with ThreadPoolExecutor(1) as thread:
                allowed = thread.submit(copy_context().run, asyncio.run, authorizing).result()
        return self._store.batch(allowed)

    async def _authorized(self, ops: Iterable[Op]) -> list[Op]:
        if (turn := active_turn.get(None)) is None:
            raise RuntimeError("The store has auth handlers, so it works only inside a task.")
        try:
            return [await self._authorize(op, user_of(turn)) for op in ops]
        except AccessDenied as refusal:
            raise TaskError(f"Access to the store was denied: {refusal}") from None

    async def _authorize(self, op: Op, user: User) -> Op:
        op = map_op(op, lambda namespace: unescape(escape(namespace)))
        value: dict[str, Any] = op._asdict()
        match op:
            case GetOp() | PutOp():
                action = "get" if isinstance(op, GetOp) else "delete" if op.value is None else "put"
                await self._handlers.authorize(user, "store", action, value)
                value["namespace"] = tuple(value["namespace"])
            case SearchOp():
                value["namespace"] = op.namespace_prefix
                wanted = await self._handlers.authorize(user, "store", "search", value)
                value["namespace_prefix"] = tuple(value["namespace"] or ())
                value["filter"] = (value["filter"] or {}) | wanted or None
            case ListNamespacesOp():
                if user.identity == "*":  # in a handler's prefix, it would match every user
                    raise AccessDenied(403, "The user's id is a wildcard.")
                ends = dict(op.match_conditions or ())
                value |= {"namespace": ends.get("prefix"), "suffix": ends.get("suffix")}
                await self._handlers.authorize(user, "store", "list_namespaces", value)
                ends = {"prefix": value["namespace"], "suffix": value["suffix"]}
                paths = (MatchCondition(end, tuple(path)) for end, path in ends.items() if path)
                value["match_conditions"] = tuple(paths)
        changed = op._replace(**{name: value[name] for name in op._fields})
        return changed if isinstance(self._store, AgentStore) else map_op(changed, _without_periods)


def _without_periods(namespace: tuple[str, ...]) -> tuple[str, ...]:
    """Refuses a period: LangGraph's stores join labels with it, so two users could share a name."""
    if any("." in label for label in namespace):
        raise ValueError("The graph's own store cannot have a period in a namespace's label.")
    return namespace


class KeptStore:
    """Keeps what a graph puts in its own `InMemoryStore`, which would lose it at a restart.

    Nodes often use that store through a variable, so the object stays and passes its calls on to
    storage. The items that the app put in it at import stay in memory, beneath the stored ones: the
    next start puts them again, perhaps changed or under new keys.
    """

    def __init__(self, own: InMemoryStore, storage: TaskStorage) -> None:
        """Make it before the storage is opened."""
        # Leave out "dims": an `InMemoryStore` never checks that number, so it is often wrong.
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
        redirect(self._own, self)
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


def redirect(store: InMemoryStore, target: BaseStore | KeptStore) -> None:
    """Has the store pass its calls to the target. Its slots leave only its class to change."""
    methods = {"__slots__": (), "batch": target.batch, "abatch": target.abatch}
    store.__class__ = type(type(store).__name__, (type(store),), methods)


def _from_the_first(op: Op) -> Op:
    """Asks for all items up to the page's end, since the page is cut from the merged results."""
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
