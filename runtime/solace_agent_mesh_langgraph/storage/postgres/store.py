"""LangGraph's store in Postgres: its `AsyncPostgresStore`, under a namespace for the agent.

Nothing is imported, connected or created until the store is first needed. It then has an event
loop of its own, so that a sync call can wait for it from any thread.
"""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from hashlib import sha256
from typing import Any, TypeVar

import psycopg
from langgraph.store.base import (
    ListNamespacesOp,
    MatchCondition,
    Op,
    Result,
    SearchOp,
    ensure_embeddings,
)

from ..contract import Closed
from ..store import OTHER_DIMS, AgentStore, Batch, Config, map_op, map_result
from .database import SLOW_SECONDS, Database
from .schema import prepare_store

logger = logging.getLogger(__name__)

T = TypeVar("T")

_CONNECTIONS = 4
_SWEEP_MINUTES = 5


class PostgresStore(AgentStore):
    def __init__(self, config: Config, url: str, timeout: float, agent: str) -> None:
        super().__init__(config)
        self._root = root_label(agent)
        self.database = Database(url, _CONNECTIONS, timeout)
        self._own_loop: asyncio.AbstractEventLoop | None = None
        self._starting = threading.Lock()
        self._preparing = asyncio.Lock()
        self._sweeper: asyncio.Task[None] | None = None
        self._idle: list[Any] = []
        self._closed = False

    async def open(self) -> None:
        """Sets up a store that langgraph.json asks for, so that a problem stops the start."""
        if self.index_config or self.ttl_config:
            await asyncio.wrap_future(self._submit(self._prepare()))

    async def close(self) -> None:
        if self._own_loop and not self._closed:
            closing = self._submit(self._close())
            self._closed = True
            await asyncio.wrap_future(closing)
            self._own_loop.call_soon_threadsafe(self._own_loop.stop)
        self._closed = True

    def _apply(self, batch: Batch) -> list[Result]:
        return self._submit(self._run(batch)).result()

    async def _aapply(self, batch: Batch) -> list[Result]:
        return await asyncio.wrap_future(self._submit(self._run(batch)))

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._starting:
            if self._closed:
                work.close()
                raise Closed
            if self._own_loop is None:
                loop = self._own_loop = asyncio.SelectorEventLoop()  # as psycopg needs on Windows
                threading.Thread(target=_serve, args=[loop], name="store", daemon=True).start()
            return asyncio.run_coroutine_threadsafe(work, self._own_loop)

    async def _prepare(self) -> None:
        async with self._preparing:
            if self._sweeper is None:
                with self.database.waiting():
                    await prepare_store(self.database, with_vectors=bool(self.index_config))
                self._sweeper = asyncio.create_task(self._sweep())

    async def _close(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        await self.database.close()
        for task in filter(None, others):
            task.cancel()
        await asyncio.gather(*filter(None, others), return_exceptions=True)

    async def _run(self, batch: Batch) -> list[Result]:
        await self._prepare()
        ops = list(map(self._inward, batch.ops))
        try:
            results = await self._with_inner(batch, lambda inner: inner.abatch(ops))
        except psycopg.DataError as error:
            if "vector dimensions" not in str(error):
                raise
            raise ValueError(OTHER_DIMS) from None
        return [_outward(op, result) for op, result in zip(batch.ops, results, strict=True)]

    async def _sweep(self) -> None:
        minutes = (self.ttl_config or {}).get("sweep_interval_minutes") or _SWEEP_MINUTES
        while True:
            try:
                await self._with_inner(Batch([]), lambda inner: inner.sweep_ttl(), SLOW_SECONDS)
            except psycopg.Error:
                logger.exception("Could not remove the store's expired items; will try again")
            await asyncio.sleep(minutes * 60)

    async def _with_inner(
        self, batch: Batch, work: Callable[[Any], Awaitable[T]], timeout: float = 0
    ) -> T:
        from langgraph.store.postgres.aio import AsyncPostgresStore

        async def embed(texts: Sequence[str]) -> list[list[float]]:
            return batch.embed(texts)

        async def attempt(connection: Any) -> T:
            index: Any = self.index_config and self.index_config | {"embed": embed}
            if not self._idle:  # each starts a task, so they are used again
                self._idle.append(AsyncPostgresStore(connection, index=index, ttl=self.ttl_config))
            inner = self._idle.pop()
            inner.conn, inner.embeddings = connection, index and ensure_embeddings(embed)
            try:
                return await work(inner)
            finally:
                self._idle.append(inner)

        return await self.database.use(attempt, timeout)

    def _inward(self, op: Op) -> Op:
        root = (self._root,)
        if not isinstance(op, ListNamespacesOp):
            return map_op(op, lambda namespace: root + namespace)
        conditions = [MatchCondition("prefix", root)] + [
            MatchCondition(end, (*root, *path) if end == "prefix" else path)
            for end, path in op.match_conditions or ()
        ]
        depth = None if op.max_depth is None else op.max_depth + 1
        return op._replace(match_conditions=tuple(conditions), max_depth=depth)


def root_label(agent: str) -> str:
    """The first label of all the agent's namespaces."""
    return sha256(agent.encode()).hexdigest()[:16]


def _outward(op: Op, result: Any) -> Any:
    result = map_result(result, lambda namespace: namespace[1:])
    if isinstance(op, SearchOp):  # in LangGraph 1.0, a search for "ann" also finds "anna"
        prefix = op.namespace_prefix
        return [item for item in result if item.namespace[: len(prefix)] == prefix]
    return result


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
