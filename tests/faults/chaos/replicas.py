"""Three replicas on Postgres, under faults that overlap."""

import asyncio
import signal
import time

import psutil

from tests.support.broker import Relay
from tests.support.postgres import PostgresServer

from .faults import REPLICAS, Fault, Fleet, fewer_than, in_order

LEASE_SECONDS = 3
OPEN_CONVERSATIONS, OPEN_FAULTS = 60, 5


class Replicas(Fleet):
    KINDS = ("kill", "freeze", "terminate", "cut", "database")

    async def start(self):
        self._postgres = self.enter_context(PostgresServer())
        self._options |= {
            "SAM_DATABASE_URL": self._postgres.url(),
            "SAM_LEASE_SECONDS": LEASE_SECONDS,
            "SAM_SHUTDOWN_GRACE_SECONDS": 0.3,  # so that some work is handed back
        }
        self._relays = [self.enter_context(Relay(self._broker.port)) for _ in range(REPLICAS)]
        self._replicas = [None] * REPLICAS
        self._locks = {target: asyncio.Lock() for target in (*range(REPLICAS), "database")}
        await asyncio.gather(*map(self._start, range(REPLICAS)))
        self._watching = asyncio.create_task(self._watch_memory())

    async def stop(self):
        self._watching.cancel()
        await super().stop()

    async def follow_schedule(self, customers, chats, faults, patience):
        """Gives the conversations' tasks. A slow machine holds up both them and the faults."""
        talks, mending, now = [], [asyncio.create_task(self._kill_holder())], 0
        for at, event in in_order(chats, faults):
            await asyncio.sleep(at - now)
            now = at
            if isinstance(event, int):
                await fewer_than(OPEN_CONVERSATIONS, talks, patience)
                talks.append(asyncio.create_task(customers.converse(event, chats[event])))
            else:
                await fewer_than(OPEN_FAULTS, mending, patience)
                mending.append(asyncio.create_task(self._inflict(event)))
        await asyncio.gather(*mending)
        return talks

    async def _watch_memory(self):
        """Notes the first replica's resident megabytes, for as long as it lives."""
        process = self._replicas[0].process
        while process.poll() is None:
            self.memory_mb.append(psutil.Process(process.pid).memory_info().rss / 1e6)
            await asyncio.sleep(0.5)

    async def _kill_holder(self):
        await self._inflict(Fault(0, "kill", await self._holder()))

    async def _inflict(self, fault):
        async with self._locks["database" if fault.kind == "database" else fault.replica]:
            replica = self._replicas[fault.replica]
            self._note(fault)
            match fault.kind:
                case "kill":
                    self._kill(replica)
                case "terminate":
                    await self._terminate(replica)
                case "freeze":
                    replica.signal(signal.SIGSTOP)
                case "cut":
                    self._relays[fault.replica].cut(refuse_for=fault.seconds)
                case "database":
                    await asyncio.to_thread(self._postgres.stop, crash=fault.replica > 0)
            await asyncio.sleep(fault.seconds)
            match fault.kind:
                case "kill" | "terminate":
                    await self._start(fault.replica)
                case "freeze":
                    self.freezes.append((replica.process.pid, time.time()))
                    replica.signal(signal.SIGCONT)
                case "database":
                    await asyncio.to_thread(self._postgres.start)

    async def _start(self, number):
        holds = {"HOLDER": number} if number else {}  # the first is never killed
        replica = self._replicas[number] = self._launch(self._relays[number], **holds)
        try:
            await asyncio.to_thread(replica.wait_for_log, replica.ready)
        except AssertionError:
            if "cannot use the database" not in replica.log:
                raise
            await self._start(number)  # as an orchestrator would
