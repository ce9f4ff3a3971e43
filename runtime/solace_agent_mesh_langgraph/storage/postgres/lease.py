"""A replica's hold on one thread. The database checks it inside every write.

The writes are numbered and sent one at a time, and the lease's row has the last one's number. If a
failover loses a write, the next finds a lower number there, and the lease is lost. The turn then
goes on from what is stored, so nothing is built on rows that are gone.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from ...tasks import Outcome, TurnRecord
from ..checkpoints.saver import ChunkSaver
from ..checkpoints.tables import ThreadTables
from ..checkpoints.values import ThreadValues
from ..codec import encode_outcome
from ..contract import Closed, LeaseLost
from .checkpoints import PostgresTables
from .connection import Rows
from .database import Database
from .replica import Replica
from .schema import IF_CURRENT

# $1 to $3 name the lease, $4 is its last acknowledged write, and $5 is this one.
_COUNTED = "sam_count_write($1, $2, $3, $4, $5)"
# Takes no lock, and holds if the lease is gone, as it is when a finish is repeated.
_NO_WRITE_IS_LOST = """NOT EXISTS (SELECT FROM sam_leases
    WHERE thread_id = $1 AND replica = $2 AND token = $3 AND writes < $4)"""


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
        self._writing = asyncio.Lock()
        self._sent = self._acknowledged = 0
        self._is_in_doubt = False  # whether the last write was given up, and may yet be stored
        self.turn = turn
        self.thread_id = f"{agent}/{turn.request.thread}"
        self.stopped: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        tables = PostgresTables(
            self._read, self.thread_id, self._write, is_branch=bool(turn.request.branch)
        )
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
            await self._call(
                _NO_WRITE_IS_LOST,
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
            with suppress(Closed):
                await self._database.run("SELECT sam_release($1, $2, $3)", *self._identity)

    @property
    def _identity(self) -> tuple[str, str, int]:
        return self.thread_id, self._replica.id, self._token

    async def _read(self, statement: str, *parameters: Any) -> Rows:
        if self._is_in_doubt:  # or it could read rows that no acknowledged number covers
            await self._write("sam_holds")
        return await self._database.run(statement, *parameters)

    async def _write(self, function: str, *arguments: Any) -> Any:
        async with self._writing:
            self._sent += 1
            try:
                result = await self._call(_COUNTED, function, *arguments)
            except asyncio.CancelledError:
                self._is_in_doubt = True
                raise
            self._acknowledged, self._is_in_doubt = self._sent, False
            return result

    async def _call(self, condition: str, function: str, *arguments: Any) -> Any:
        result = None
        if not self._ended:
            statement = _statement(condition, function, len(arguments))
            counts = self._acknowledged, self._sent
            with suppress(Closed):
                [(result,)] = await self._database.run(
                    statement, *self._identity, *counts, *arguments
                )
        if result in (None, False):
            if not self._ended:
                self.stop("lost")
            raise LeaseLost(self.thread_id)
        return result


@cache
def _statement(condition: str, function: str, arity: int) -> str:
    arguments = ", ".join(f"${n}" for n in (1, 2, 3, *range(6, 6 + arity)))
    return f"SELECT CASE WHEN {condition} THEN {function}({arguments}) END {IF_CURRENT}"
