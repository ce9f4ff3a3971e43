"""A record, outside the cluster, of every step that any pod has started."""

import asyncio
import json
from collections import defaultdict, namedtuple
from contextlib import asynccontextmanager, closing
from itertools import pairwise

STEPS = [0, 1, 2]

Run = namedtuple("Run", "step pod process")


class Ledger:
    def __init__(self):
        self.runs = defaultdict(list)  # by the text of their request
        self.killed = set()  # processes
        self.crash_next = False
        self.crashed = None  # the text of the request that was told to crash

    @asynccontextmanager
    async def listening(self, host):
        with closing(await asyncio.start_server(self._record, host, 0)) as server:
            self.address = f"{host}:{server.sockets[0].getsockname()[1]}"
            yield self

    def processes(self, pod):
        return {run.process for runs in self.runs.values() for run in runs if run.pod == pod}

    def repeats(self):
        return sum(len(runs) - len({run.step for run in runs}) for runs in self.runs.values())

    def problem(self, text):
        """Each step runs once and in order. Only one that a kill cut short may start again."""
        runs = self.runs[text]
        cut_short = [a for a, b in pairwise(runs) if a.step == b.step and a.process in self.killed]
        if [run.step for run in runs if run not in cut_short] != STEPS:
            return f"{text} did not run exactly once: {runs}"
        return None

    async def _record(self, reader, writer):
        with closing(writer):
            if line := await reader.readline():
                text, *fields = json.loads(line)
                self.runs[text].append(run := Run(*fields))
                # In the middle, so that the request has a finished step and one to come.
                if self.crash_next and run.step == 1:
                    self.crash_next, self.crashed = False, text
                    self.killed.add(run.process)
                    writer.write(b"crash")
