"""The soak test: `python -m tests.faults.soak`."""

import asyncio
import json
import sys
import time
from statistics import median

import click
import psutil

from tests.support.broker import BrokerProcess
from tests.support.fixtures import AGENTS, Site
from tests.support.postgres import PostgresServer

# The cache of history is made small, so that it is full by the end of the warm-up.
WITH_SMALL_CACHE = """
from solace_agent_mesh_langgraph.cli import main
from solace_agent_mesh_langgraph.storage import chunks
chunks.CACHE_BYTES = 2**19
main()
"""
# How much each may grow from the second fifth of the run to the last.
ALLOWED = {"MB": 3, "threads": 2, "descriptors": 2}
MESSAGES_EACH = 9


async def converse(mesh):
    """Every way in which a turn can end. Gives the conversation."""

    async def expect(state, sending):
        exchange = await (await sending).ended()
        assert exchange.state == state, exchange.replies
        return exchange

    context = (await expect("completed", mesh.send("hello " * 500))).context_id
    for text, state in [
        ("count 50", "completed"),
        ("block 0.01", "completed"),
        ("ask", "input-required"),
        ("Oslo", "completed"),
        ("fail", "failed"),
    ]:
        await expect(state, mesh.send(text, context=context))
    await expect("completed", mesh.delegate("hello", context=context))
    sleeper = await (await mesh.send("sleep 60", context=context)).reached("sleeping")
    await mesh.cancel(sleeper.task_id)
    assert (await sleeper.ended()).state == "canceled"
    return context


async def history(mesh, context):
    return json.loads((await mesh.ask("history", context=context)).text)


async def soak(name, broker_url, seconds, rate, **env):
    """Prints the figures, and gives the problems."""
    with Site(broker_url) as site:
        command = ["-c", WITH_SMALL_CACHE, "run", str(AGENTS)]
        options = {"command": command, "fresh": True, "SAM_HTTP_PORT": 0}
        agent = await asyncio.to_thread(site.start, **options, **env)
        process, samples = psutil.Process(agent.process.pid), []
        async with site.caller() as mesh:
            first, began = await converse(mesh), time.monotonic()
            before = await history(mesh, first)
            while (now := time.monotonic()) < began + seconds:
                await asyncio.gather(converse(mesh), converse(mesh))
                sample = process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()
                samples.append(sample)
                await asyncio.sleep(now + 2 * MESSAGES_EACH / rate - time.monotonic())
            is_kept = before and (await history(mesh, first))[: len(before)] == before
    problems = [] if is_kept else [f"{name}: the first conversation has been forgotten"]
    print(f"{name}: {len(samples) * 2 * MESSAGES_EACH} messages")
    for (unit, allowed), values in zip(ALLOWED.items(), zip(*samples, strict=True), strict=True):
        fifths = [
            median(values[len(values) * n // 5 : len(values) * (n + 1) // 5]) for n in range(5)
        ]
        print(f"  {unit:<12}", *(f"{value:7.1f}" for value in fifths))
        if fifths[4] - fifths[1] > allowed:
            problems.append(f"{name}: grew by {fifths[4] - fifths[1]:.1f} {unit}")
    return problems


async def soak_both(seconds, rate):
    with BrokerProcess() as broker, PostgresServer() as postgres:
        found = await asyncio.gather(
            soak("embedded", broker.url, seconds, rate),
            soak("postgres", broker.url, seconds, rate, SAM_DATABASE_URL=postgres.url()),
        )
    return [problem for problems in found for problem in problems]


@click.command(context_settings={"show_default": True})
@click.option("--minutes", default=10.0, type=click.FloatRange(1))
@click.option(
    "--rate", default=15, type=click.IntRange(2), help="Messages a second, to each agent."
)
def main(minutes, rate):
    """Keeps two agents busy, and prints the median of each fifth of the run."""
    sys.exit("\n".join(asyncio.run(soak_both(minutes * 60, rate))) or None)


if __name__ == "__main__":
    main()
