"""Replicas of the journal-keeping agent, on one shared queue and one database."""

import asyncio
import json
from collections import namedtuple
from pathlib import Path

from tests.support.exchange import until

AGENT = Path(__file__).parent / "agent"
LEASE_SECONDS = 4  # long enough that a replica on a busy machine keeps it

Step = namedtuple("Step", "name text replica time")


class Cluster:
    def __init__(self, site, database_url, folder):
        self.site, self.folder = site, folder
        self.env = {
            "SAM_DATABASE_URL": database_url,
            "SAM_LEASE_SECONDS": LEASE_SECONDS,
            "SAM_HTTP_PORT": 0,
            "FOLDER": folder,
        }
        self.launched = []
        folder.mkdir(exist_ok=True)
        (folder / "journal").touch()

    def launch(self, name, graph=None, directory=AGENT, **env):
        settings = self.env | env | {"REPLICA": name}
        self.launched.append(self.site.process(graph, directory=directory, **settings).launch())
        return self.launched[-1]

    async def start(self, *names, **options):
        """Starts the replicas together, and gives them, or the only one."""
        replicas = [self.launch(name, **options) for name in names]
        for replica in replicas:
            await asyncio.to_thread(replica.wait_for_log, replica.ready)
        return replicas if len(replicas) > 1 else replicas[0]

    def open_gate(self, *names):
        for name in names:
            (self.folder / f"gate-{name}").touch()

    def steps(self, name=None, text=None):
        lines = (self.folder / "journal").read_text().split("\n")[:-1]
        steps = (Step(*json.loads(line)) for line in lines)
        return [each for each in steps if name in (None, each.name) and text in (None, each.text)]

    def ran(self, text):
        return [f"{step.name} on {step.replica}" for step in self.steps(text=text)]

    async def holding(self, count):
        await until(lambda: len(self.steps("hold")) >= count)
        return self.steps("hold")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for replica in self.launched:
            replica.kill()
            print(f"--- replica {replica.env['REPLICA']}\n{replica.log[-6000:]}")


async def history(mesh, context):
    return json.loads((await mesh.ask("history", context=context)).text)
