"""One agent with the default settings, and so the embedded database, under one fault at a time."""

import asyncio
import signal
import sqlite3
import time
from contextlib import closing

from solace_agent_mesh_langgraph.storage.sqlite.files import agents_in
from tests.support.broker import Relay

from .faults import Fault, Fleet, fewer_than, in_order

OPEN_CONVERSATIONS = 12
REPLIES_BETWEEN_FAULTS = 5
KILLS_OF_ONE_MESSAGE = 3  # a turn that has been started five times fails, and rightly so


class Embedded(Fleet):
    # "second copy" starts one on the same folder. It waits, and follows the next that is ended.
    KINDS = ("kill", "freeze", "terminate", "cut", "second copy", *["kill"] * 5)

    async def start(self):
        self._options |= {"AGENT_STATE_DIR": self._folder / "state", "HOLDER": 0}
        self._relay = self.enter_context(Relay(self._broker.port))
        self._waiting = []
        self._sent_at_kills = [0] * KILLS_OF_ONE_MESSAGE  # how many messages had been sent
        await self._start()

    async def stop(self):
        await asyncio.gather(*map(self._terminate, self._waiting))
        await super().stop()
        [path] = agents_in(self._folder / "state").values()
        with closing(sqlite3.connect(path)) as db:
            if (found := db.execute("PRAGMA integrity_check").fetchall()) != [("ok",)]:
                self.problems.append(f"the file is damaged: {found}")

    async def follow_schedule(self, customers, chats, faults, patience):
        """Gives the conversations' tasks. A restart halts them all, so replies set the pace."""
        talks = []
        for _, event in in_order(chats, faults):
            if isinstance(event, int):
                await fewer_than(OPEN_CONVERSATIONS, talks, patience)
                talks.append(asyncio.create_task(customers.converse(event, chats[event])))
                continue
            if not self.inflicted:
                await self._holder()
                await self._inflict(Fault(0, "kill"), customers)
            await self._wait_for_progress(customers, talks, patience)
            await self._inflict(event, customers)
        return talks

    async def _wait_for_progress(self, customers, talks, patience):
        old = [each for _, each in customers.sent[: self._sent_at_kills[-KILLS_OF_ONE_MESSAGE]]]
        enough, deadline = customers.replies + REPLIES_BETWEEN_FAULTS, time.monotonic() + patience
        while time.monotonic() < deadline and not all(talk.done() for talk in talks):
            old = [exchange for exchange in old if not exchange.replies]
            if customers.replies >= enough and not old:
                return
            await asyncio.sleep(0.02)

    async def _inflict(self, fault, customers):
        self._note(fault)
        match fault.kind:
            case "kill":
                self._kill(self._agent)
                self._sent_at_kills.append(len(customers.sent))
                await self._start()
            case "terminate":
                await self._terminate(self._agent)
                await self._start()
            case "freeze":
                self._agent.signal(signal.SIGSTOP)
                await asyncio.sleep(fault.seconds)
                self._agent.signal(signal.SIGCONT)
            case "cut":
                self._relay.cut(refuse_for=fault.seconds)
                await asyncio.sleep(fault.seconds)
            case "second copy" if not self._waiting:
                self._waiting.append(copy := self._launch(self._relay))
                await asyncio.to_thread(copy.wait_for_log, "so this one waits")

    async def _start(self):
        self._agent = self._waiting.pop() if self._waiting else self._launch(self._relay)
        await asyncio.to_thread(self._agent.wait_for_log, self._agent.ready)
