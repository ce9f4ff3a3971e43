"""One run of the fault test."""

import asyncio
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.broker import BrokerProcess
from tests.support.fixtures import Site
from tests.support.postgres import PostgresServer

from .customers import Customers, long_chats
from .faults import Fleet

OPEN_CONVERSATIONS, OPEN_FAULTS = 60, 5


@dataclass
class Findings:
    problems: list[str]
    messages: int
    mix: dict[str, int]
    faults_under_load: int  # those before the last reply
    repeated_replies: int
    repeated_steps: int
    repeated_cancels: int
    memory_mb: list[float]  # of the replica that lives throughout, twice a second
    logs: list[str]


async def follow_schedule(customers, chats, fleet, faults, patience):
    """Gives the conversations' tasks. A slow machine holds up both them and the faults."""
    gap = max(fault.at for fault in faults) / len(chats)
    schedule = [(n * gap, n) for n in range(len(chats))] + [(each.at, each) for each in faults]
    talks, mending, now = [], [], 0
    for at, event in sorted(schedule, key=lambda entry: entry[0]):
        await asyncio.sleep(at - now)
        now = at
        if isinstance(event, int):
            await fewer_than(OPEN_CONVERSATIONS, talks, patience)
            talks.append(asyncio.create_task(customers.converse(event, chats[event])))
        else:
            await fewer_than(OPEN_FAULTS, mending, patience)
            mending.append(asyncio.create_task(fleet.inflict(event)))
    await asyncio.gather(*mending)
    return talks


async def fewer_than(limit, tasks, patience):
    if len(unfinished := [task for task in tasks if not task.done()]) >= limit:
        await asyncio.wait(unfinished, timeout=patience, return_when=asyncio.FIRST_COMPLETED)


async def run_trial(
    requests, faults, *, step_seconds=0.5, patience=60, acknowledge_early=False, **settings
):
    """A request is lost once the faults are over and no reply has come for `patience` seconds."""
    with (
        tempfile.TemporaryDirectory() as folder,
        BrokerProcess() as broker,
        PostgresServer() as postgres,
        Site(broker.url) as site,
        Fleet(
            site,
            broker,
            postgres,
            {"FOLDER": folder, "STEP_SECONDS": step_seconds} | settings,
            acknowledge_early=acknowledge_early,
        ) as fleet,
    ):
        journal = Path(folder, "journal")
        journal.touch()
        await fleet.start()
        async with site.caller() as mesh:
            customers, chats, memory_mb = Customers(mesh), long_chats(requests), []
            watching = asyncio.create_task(fleet.watch_memory(memory_mb))
            talks = await follow_schedule(customers, chats, fleet, faults, patience)
            customers.last_reply_at = time.monotonic()
            while time.monotonic() < customers.last_reply_at + patience:
                if not (await asyncio.wait(talks, timeout=0.5))[1]:
                    break
            for talk in talks:
                if not talk.cancel():
                    talk.result()
            watching.cancel()
            await fleet.stop()
        customers.check_replies()
        repeated_steps = customers.check_journal(journal.read_text().splitlines(), fleet.freezes)
        last_reply_at = max(customers.replied_at.values(), default=0)
        return Findings(
            problems=customers.problems + fleet.problems,
            messages=len(customers.sent),
            mix=dict(customers.mix),
            faults_under_load=sum(at < last_reply_at for at in fleet.inflicted_at),
            repeated_replies=sum(len(exchange.replies[1:]) for _, exchange in customers.sent),
            repeated_steps=repeated_steps,
            repeated_cancels=customers.repeated_cancels,
            memory_mb=memory_mb,
            logs=[replica.log for replica in fleet.launched],
        )
