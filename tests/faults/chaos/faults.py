"""What both forms of the fault test share: the faults, and the processes that suffer them."""

import asyncio
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tests.support.exchange import until

AGENT = Path(__file__).parent / "agent"
REPLICAS = 3


@dataclass(frozen=True)
class Fault:
    at: float
    kind: str
    replica: int = 0
    seconds: float = 0  # until it is mended


def draw_faults(random, kinds, count, interval):
    """Equally many of each of the `kinds`, at times that let them overlap.

    The first replica is never ended, so that its memory can be watched over the whole run.
    """
    kinds = [kinds[number % len(kinds)] for number in range(count)]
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


def in_order(chats, faults):
    """The faults with their times, and between them the conversations' numbers, evenly spread."""
    end = max(fault.at for fault in faults)
    schedule = [(each.at, each) for each in faults]
    schedule += [(end * (n / (len(chats) - 1)), n) for n in range(len(chats))]
    return sorted(schedule, key=lambda entry: entry[0])


async def fewer_than(limit, tasks, patience):
    if len(unfinished := [task for task in tasks if not task.done()]) >= limit:
        await asyncio.wait(unfinished, timeout=patience, return_when=asyncio.FIRST_COMPLETED)


class Fleet(ExitStack):
    """Every process of one run. A subclass has `start` and `follow_schedule`."""

    def __init__(self, site, broker, folder, env, *, acknowledge_early):
        super().__init__()
        self.problems = []
        self.freezes = []  # (process id, when it woke), of those that others may take over from
        self.inflicted = []  # (kind, when)
        self.launched = []
        self.memory_mb = []
        self._site, self._broker, self._folder = site, broker, folder
        wrapper = [str(AGENT.with_name("acknowledge_early.py")), "run", str(AGENT)]
        command = wrapper if acknowledge_early else None
        self._options = env | {"FOLDER": folder, "directory": AGENT, "command": command}

    async def stop(self):
        running = [each for each in self.launched if each.process.returncode is None]
        await asyncio.gather(*map(self._terminate, running))
        for agent in self.launched:
            if "Traceback" in (log := agent.log):
                self.problems.append(
                    f"traceback in the log: {log[log.index('Traceback') :][:3000]}"
                )

    async def _holder(self):
        """Waits for the step that hangs until it is killed, and gives its process's `HOLDER`."""
        held = self._folder / "held"
        await until(held.is_symlink, timeout=60)
        return int(held.readlink().name)

    def _note(self, fault):
        self.inflicted.append((fault.kind, time.time()))

    def _launch(self, relay, **env):
        agent = self._site.process(None, SOLACE_BROKER_URL=relay.url, **self._options | env)
        self.launched.append(agent.launch())
        self.callback(agent.kill)
        return agent

    def _kill(self, agent):
        if (code := agent.process.poll()) is not None:
            self.problems.append(f"an agent had exited by itself, with {code}: {agent.log[-1000:]}")
        agent.kill()

    async def _terminate(self, agent):
        if code := await asyncio.to_thread(agent.stop):
            self.problems.append(f"an agent exited with {code}: {agent.log[-1000:]}")
