"""Three replicas, and the five things that can be done to them."""

import asyncio
import signal
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.broker import Relay

AGENT = Path(__file__).parent / "agent"
KINDS = ("kill", "freeze", "terminate", "cut", "database")
REPLICAS = 3
LEASE_SECONDS = 3


@dataclass(frozen=True)
class Fault:
    at: float
    kind: str
    replica: int
    seconds: float  # until it is mended


def draw_faults(random, count, interval):
    """Equally many of each kind, at times that let them overlap.

    The first replica is never ended, so that its memory can be watched over the whole run.
    """
    kinds = [KINDS[number % len(KINDS)] for number in range(count)]
    random.shuffle(kinds)
    # Freezes fall on both sides of the lease, and of the broker's patience.
    longest = {"freeze": 4 * interval, "cut": 2 * interval, "database": interval}
    return [
        Fault(
            at=(number + random.random()) * interval,
            kind=kind,
            replica=random.randrange(kind in ("kill", "terminate"), REPLICAS),
            seconds=random.uniform(0, longest.get(kind, 1)),
        )
        for number, kind in enumerate(kinds)
    ]


class Fleet(ExitStack):
    def __init__(self, site, broker, postgres, env, *, acknowledge_early):
        super().__init__()
        self.problems = []
        self.freezes = []  # (process id, when it woke)
        self.inflicted_at = []
        self.launched = []
        self._site, self._postgres = site, postgres
        wrapper = [str(AGENT.with_name("acknowledge_early.py")), "run", str(AGENT)]
        self._options = env | {
            "directory": AGENT,
            "command": wrapper if acknowledge_early else None,
            "SAM_QUEUE_TYPE": "shared",
            "SAM_DATABASE_URL": postgres.url(),
            "SAM_LEASE_SECONDS": LEASE_SECONDS,
            "SAM_SHUTDOWN_GRACE_SECONDS": 0.3,  # so that some work is handed back
        }
        self._relays = [self.enter_context(Relay(broker.port)) for _ in range(REPLICAS)]
        self._replicas = [None] * REPLICAS
        self._locks = {target: asyncio.Lock() for target in (*range(REPLICAS), "database")}

    async def start(self):
        await asyncio.gather(*map(self._start, range(REPLICAS)))

    async def stop(self):
        await asyncio.gather(*map(self._terminate, self._replicas))
        for replica in self.launched:
            if "Traceback" in (log := replica.log):
                self.problems.append(
                    f"traceback in the log: {log[log.index('Traceback') :][:3000]}"
                )

    async def watch_memory(self, samples):
        """Adds the first replica's resident megabytes, for as long as it lives."""
        process = self._replicas[0].process
        while process.poll() is None:
            samples.append(psutil.Process(process.pid).memory_info().rss / 1e6)
            await asyncio.sleep(0.5)

    async def inflict(self, fault):
        async with self._locks["database" if fault.kind == "database" else fault.replica]:
            replica = self._replicas[fault.replica]
            self.inflicted_at.append(time.time())
            match fault.kind:
                case "kill":
                    if (code := replica.process.poll()) is not None:
                        self.problems.append(f"a replica had exited by itself, with {code}")
                    replica.kill()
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
        url = self._relays[number].url
        replica = self._site.process(None, SOLACE_BROKER_URL=url, **self._options).launch()
        self.callback(replica.kill)
        self.launched.append(replica)
        self._replicas[number] = replica
        try:
            await asyncio.to_thread(replica.wait_for_log, replica.ready)
        except AssertionError:
            if "cannot use the database" not in replica.log:
                raise
            await self._start(number)  # as an orchestrator would

    async def _terminate(self, replica):
        if code := await asyncio.to_thread(replica.stop):
            self.problems.append(f"a replica exited with {code}: {replica.log[-1000:]}")
