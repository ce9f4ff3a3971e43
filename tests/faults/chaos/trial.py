"""One run of the fault test."""

import asyncio
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.support.broker import BrokerProcess
from tests.support.fixtures import Site

from .customers import Customers, long_chats


@dataclass
class Findings:
    problems: list[str]
    messages: int
    mix: dict[str, int]
    faults_under_load: dict[str, int]  # by kind, those before the last reply
    repeated_replies: int
    repeated_steps: int
    repeated_cancels: int
    memory_mb: list[float]  # of the replica that lives throughout, if one does, twice a second
    logs: list[str]


async def run_trial(
    form, requests, faults, *, step_seconds=0.5, patience=60, acknowledge_early=False, **settings
):
    """A request is lost once the faults are over and no reply has come for `patience` seconds.

    `form` is `Replicas` or `Embedded`.
    """
    env = {"STEP_SECONDS": step_seconds} | settings
    with (
        tempfile.TemporaryDirectory() as folder,
        BrokerProcess() as broker,
        Site(broker.url) as site,
        form(site, broker, Path(folder), env, acknowledge_early=acknowledge_early) as fleet,
    ):
        journal = Path(folder, "journal")
        journal.touch()
        await fleet.start()
        async with site.caller() as mesh:
            customers = Customers(mesh)
            talks = await fleet.follow_schedule(customers, long_chats(requests), faults, patience)
            customers.last_reply_at = time.monotonic()
            while time.monotonic() < customers.last_reply_at + patience:
                if not (await asyncio.wait(talks, timeout=0.5))[1]:
                    break
            for talk in talks:
                if not talk.cancel():
                    talk.result()
            await fleet.stop()
        customers.check_replies()
        repeated_steps = customers.check_journal(journal.read_text().splitlines(), fleet.freezes)
        last_reply_at = max(customers.replied_at.values(), default=0)
        return Findings(
            problems=customers.problems + fleet.problems,
            messages=len(customers.sent),
            mix=dict(customers.mix),
            faults_under_load=dict(Counter(k for k, at in fleet.inflicted if at < last_reply_at)),
            repeated_replies=sum(len(exchange.replies[1:]) for _, exchange in customers.sent),
            repeated_steps=repeated_steps,
            repeated_cancels=customers.repeated_cancels,
            memory_mb=fleet.memory_mb,
            logs=[agent.log for agent in fleet.launched],
        )
