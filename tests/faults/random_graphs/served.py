"""One life of a process that serves the turns through the engine, until it is killed."""

import asyncio
import json
import os
import signal
from itertools import count

from langgraph.config import get_config

from solace_agent_mesh_langgraph.settings.storage import StorageSettings
from solace_agent_mesh_langgraph.storage import make_storage
from solace_agent_mesh_langgraph.storage.saver import ChunkSaver
from solace_agent_mesh_langgraph.storage.sqlite.database import SqliteDatabase
from solace_agent_mesh_langgraph.tasks import Requester
from tests.support.deployment import Deployment

from .bare import build, state_of
from .graphs import Watcher

NOT_RESULTS = {"__error__", "__error_source_node__", "__interrupt__", "__resume__"}
# The second follows a kill between the closing of a failed turn's steps and its outcome.
PLANNED_FAILURES = ("Planned: failed", "It went down before it could say why.")


def read_journal(folder):
    return [json.loads(line) for line in (folder / "journal").read_text().splitlines()]


class Life(Watcher):
    """Is killed at its `fatal` moment: a node's start or end, or either side of a write."""

    def __init__(self, seed, turns, folder, fatal):
        self._seed, self._turns, self._folder = seed, turns, folder
        self._fatal, self._moments = fatal, count(1)
        self._results = {
            entry[1]: entry[2:] for entry in read_journal(folder) if entry[0] == "turn"
        }
        self._journal = os.open(folder / "journal", os.O_WRONLY | os.O_APPEND)
        self._running, self._release = [], None

    async def serve(self, database_url):
        self._watch_writes()
        settings = StorageSettings(database_url=database_url, lease_seconds=1, pool_size=2)
        self._storage = make_storage(settings, "A", self._folder.name, self._folder / "state")
        await self._storage.open()
        for turn in self._turns:
            await self._play(turn)
        await self._storage.close()

    def began(self, key):
        metadata = get_config()["metadata"]
        task = metadata["langgraph_checkpoint_ns"]
        step = None if "|" in task else metadata["langgraph_step"]
        self._note("began", key, task.rpartition(":")[2], self._running[-1].number, step)
        self._moment()

    def ended(self, key):
        self._moment()

    async def arrived(self):
        if (turn := self._running[-1]).holds_next:
            await self._play(self._turns[turn.number + 1])

    async def cancel(self):
        task_id = self._running[-1].request().task_id
        await self._deployment.service.cancel(task_id, Requester(None, None))
        await asyncio.Event().wait()

    async def _play(self, turn):
        """Sends the request until it has an outcome, as a queue would."""
        if turn.number in self._results:
            return
        if turn.release != self._release:
            self._release, (self._graph, _) = turn.release, build(self._seed, turn.release, self)
            self._deployment = await Deployment.of(self._graph, self._storage, max_attempts=100)
        before = [each for each in self._turns[: turn.number] if each.thread == turn.thread]
        request = turn.request(self._results[before[-1].number][1] if turn.answers else None)
        self._running.append(turn)
        outcome = await self._deployment.ask(request)
        self._running.pop()
        ids = {question.value: question.id for question in outcome.questions}
        found = {"outcome": outcome.state}
        if outcome.state != "canceled" and not outcome.content.text.endswith(PLANNED_FAILURES):
            found["said"] = sorted(ids) or outcome.content.text
        if not turn.holds_next:
            saver, thread = self._storage.reader(request.conversation)
            found["conversation"] = await state_of(
                self._graph.copy({"checkpointer": saver}), thread
            )
        self._results[turn.number] = found, ids
        self._note("turn", turn.number, found, ids)

    def _watch_writes(self):
        put, put_writes, write = ChunkSaver.aput, ChunkSaver.aput_writes, SqliteDatabase.write

        async def aput(saver, config, checkpoint, metadata, new_versions):
            self._moment()
            stored = await put(saver, config, checkpoint, metadata, new_versions)
            self._moment()
            return stored

        async def aput_writes(saver, config, writes, task_id, task_path=""):
            self._moment()
            await put_writes(saver, config, writes, task_id, task_path)
            if {channel for channel, _ in writes} - NOT_RESULTS:
                self._note("stored", task_id)
            self._moment()

        async def write_in_sqlite(database, work):
            result = await write(database, lambda db: (work(db), self._moment())[0])  # uncommitted
            self._moment()
            return result

        ChunkSaver.aput, ChunkSaver.aput_writes = aput, aput_writes
        SqliteDatabase.write = write_in_sqlite

    def _note(self, *entry):
        os.write(self._journal, json.dumps(entry).encode() + b"\n")

    def _moment(self):
        if next(self._moments) == self._fatal:
            self._note("killed")
            os.kill(os.getpid(), signal.SIGKILL)
