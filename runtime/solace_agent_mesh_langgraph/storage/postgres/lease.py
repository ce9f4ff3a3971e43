"""A replica's hold on one thread. The database checks it inside every write."""

import asyncio
from collections.abc import Callable
from functools import cache
from typing import Any

from ...tasks import Outcome, TurnRecord
from ..checkpoints.saver import ChunkSaver
from ..checkpoints.tables import ThreadTables
from ..checkpoints.values import ThreadValues
from ..codec import encode_outcome
from ..contract import Closed, LeaseLost
from .checkpoints import PostgresTables
from .database import Database
from .replica import Replica


class PostgresLease:
    def __init__(
        self,
        database: Database,
        replica: Replica,
        token: int,
        agent: str,
        turn: TurnRecord,
        values_in: Callable[[ThreadTables], ThreadValues],
        *,
        is_empty: bool,
    ) -> None:
        self._database, self._replica, self._token, self._agent = database, replica, token, agent
        self._ended = False
        self.turn = turn
        self.thread_id = f"{agent}/{turn.request.thread}"
        self.stopped: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        tables = PostgresTables(database, self.thread_id, self._write)
        self.checkpointer = ChunkSaver(values_in(tables), is_empty=is_empty)
        replica.watch(token, self.stop)

    def stop(self, reason: str) -> None:
        if reason == "lost":
            self._ended = True
            self._replica.drop(self._token)
        if not self.stopped.done():
            self.stopped.set_result(reason)

    async def finish(self, outcome: Outcome) -> None:
        request = self.turn.request
        encoded = encode_outcome(outcome)
        # A beat that finds the lease gone from now on does not mean a takeover.
        self._replica.watch(self._token, None)
        try:
            await self._write(
                "sam_finish",
                f"{self._agent}/{request.turn_id}",
                f"{self._agent}/{request.conversation}",
                encoded,
                outcome.state,
                outcome.ended_at,
                bool(request.branch),
            )
            self._ended = True
        finally:
            self._replica.drop(self._token)

    async def release(self) -> None:
        self._replica.drop(self._token)
        if not self._ended:
            self._ended = True
            await self._call("sam_release")

    async def _write(self, function: str, *arguments: Any) -> None:
        if self._ended:
            raise LeaseLost(self.thread_id)
        if not await self._call(function, *arguments):
            if not self._ended:
                self.stop("lost")
            raise LeaseLost(self.thread_id)

    async def _call(self, function: str, *arguments: Any) -> bool:
        arguments = (self.thread_id, self._replica.id, self._token, *arguments)
        try:
            [(held,)] = await self._database.run(_statement(function, len(arguments)), *arguments)
        except Closed:
            return False
        return bool(held)


@cache
def _statement(function: str, arity: int) -> str:
    return f"SELECT {function}({', '.join(f'${n + 1}' for n in range(arity))})"
