"""Each measure sets two things side by side, in interleaved rounds, and yields their medians."""

import asyncio
import math
import time
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from solace_agent_mesh_langgraph.settings.storage import StorageSettings
from solace_agent_mesh_langgraph.storage import make_storage
from solace_agent_mesh_langgraph.tasks import Content, Outcome
from tests.runtime.storage.tools import query
from tests.support.deployment import request
from tests.support.signing import oidc_provider

from . import contenders
from .contenders import Load, bare, mesh, own_core
from .graphs import LONG_WAIT_SECONDS, TOKEN_SECONDS, WAIT_SECONDS

MEASURES = {}
DONE = Content("done")


@dataclass(frozen=True)
class Row:
    name: str
    ours: float
    other: float
    unit: str
    target: float | None = None
    at_least: bool = False

    @property
    def ratio(self):
        return self.ours / self.other if self.other else math.nan

    @property
    def met(self):
        return self.ratio >= self.target if self.at_least else self.ratio <= self.target


def measure(function):
    MEASURES[function.__name__] = function
    return function


async def rounds_of(count, *pairs):
    """`pairs` are (contender, load). A first round warms each up and is not counted."""
    rounds = [[await each.measure(load) for each, load in pairs] for _ in range(count + 1)]
    return rounds[1:]


def medians_of(rounds, field):
    columns = zip(*rounds, strict=True)
    return [median(getattr(result, field) for result in column) for column in columns]


async def medians(lab, field, *pairs):
    with own_core([pid for contender, _ in pairs for pid in contender.pids]):
        return medians_of(await rounds_of(lab.rounds, *pairs), field)


def with_postgres(lab):
    return {"SAM_DATABASE_URL": lab.postgres.new_database()}


def storages(lab):
    return [("Default", {}), ("Postgres", with_postgres(lab))]


@measure
async def default(lab):
    async with mesh(lab.broker, "echo") as ours, bare("echo") as other:
        costs = await medians(lab, "cpu_ms", (ours, Load(1000)), (other, Load(1000)))
    yield Row("Default: CPU per echo, against the bare graph", *costs, "ms", 0.7)


@measure
async def default_chat(lab):
    load = Load(300, 1, "", "[0-9a-f]{2000}", context="long")
    with TemporaryDirectory() as one, TemporaryDirectory() as another:
        async with (
            mesh(lab.broker, "chat", AGENT_STATE_DIR=one) as ours,
            bare("chat", Path(another, "bare.sqlite")) as other,
        ):
            for contender in (ours, other):
                await contender.apply(load)
            sizes = [sum(f.stat().st_size for f in Path(d).iterdir()) / 1e6 for d in (one, another)]
            written = ours.written_mb, other.written_mb
            costs = await medians(
                lab, "cpu_ms", *((c, replace(load, count=4)) for c in (ours, other))
            )
    yield Row("Default: stored by a chat of 300 turns, against the bare graph", *sizes, "MB", 0.05)
    yield Row("Default: written by that chat, against the bare graph", *written, "MB")
    yield Row("Default: CPU of its next turns, against the bare graph", *costs, "ms", 1.0)


@measure
async def postgres(lab):
    async with (
        mesh(lab.broker, "echo", **with_postgres(lab)) as ours,
        bare("echo", lab.postgres.new_database()) as other,
    ):
        costs = await medians(lab, "cpu_ms", (ours, Load(400)), (other, Load(400)))
    yield Row("Postgres: CPU per echo, against the bare graph", *costs, "ms", 0.9)


@measure
async def http(lab):
    async with contenders.http() as ours, contenders.adapter() as other:
        costs = await medians(lab, "cpu_ms", (ours, Load(600)), (other, Load(300)))
    rates = (1000 / cost for cost in costs)
    yield Row("HTTP: echoes per CPU second, against a2a-adapter", *rates, "/s", 2, at_least=True)


@measure
async def verification(lab):
    load = Load(1000)
    async with (
        mesh(lab.broker, "echo", TRUST_MANAGER_ENABLED="true") as ours,
        mesh(lab.broker, "echo") as other,
    ):
        costs = await medians(lab, "cpu_ms", (ours, load), (other, load))
    yield Row("Mesh: CPU per echo with SAM's token verified, against none", *costs, "ms", 1.15)
    with oidc_provider() as provider:
        async with contenders.http(provider) as ours, contenders.http() as other:
            costs = await medians(lab, "cpu_ms", (ours, load), (other, load))
    yield Row("HTTP: CPU per echo with an OIDC token verified, against none", *costs, "ms", 1.15)


def speech(tokens, count, in_flight):
    return Load(count, in_flight, str(tokens), "tok " * tokens)


@measure
async def first_token(lab):
    load = speech(10, 20, 1)
    for name, settings in storages(lab):
        url = settings and lab.postgres.new_database()
        async with mesh(lab.broker, "tokens", **settings) as ours, bare("tokens", url) as other:
            times = await medians(lab, "first_token_ms", (ours, load), (other, load))
        assert min(times) > TOKEN_SECONDS * 1000, "something was timed that came before the token"
        yield Row(f"{name}: first token, against the bare graph", *times, "ms", 1.2)


@measure
async def start(lab):
    async def first_answer(launch):
        async with launch as contender:
            await contender.apply(Load(1, 1))
            elapsed = time.perf_counter() - contender.launched_at
            await asyncio.sleep(0.5)
            return elapsed, contender.memory_mib

    rounds = [
        (*await first_answer(mesh(lab.broker, "echo")), *await first_answer(bare("echo")))
        for _ in range(lab.rounds + 1)
    ]
    seconds, size, bare_seconds, bare_size = map(median, zip(*rounds[1:], strict=True))
    yield Row("Start to first answer, against the bare graph", seconds, bare_seconds, "s", 0.9)
    yield Row("Idle memory, against the bare graph", size, bare_size, "MiB", 1.15)


@measure
async def crowd(lab):
    async with mesh(lab.broker, "wait", SAM_MAX_CONCURRENT_REQUESTS=0) as ours:
        costs = await medians(lab, "cpu_ms", (ours, Load(2000, 1000)), (ours, Load(1000, 100)))
    yield Row("CPU per wait with 1,000 in flight, against 100", *costs, "ms", 1.25)


async def tenfold(lab, name, graph, small, large):
    async with mesh(lab.broker, graph, SAM_MAX_MODEL_CALLS=0) as ours, bare(graph) as other:
        pairs = [(contender, load) for contender in (ours, other) for load in (large, small)]
        much, little, bare_much, bare_little = await medians(lab, "cpu_ms", *pairs)
    yield Row(f"CPU with 10x the {name}, against 1x", much, little, "ms", 10)
    yield Row(f"The bare graph's CPU with 10x the {name}", bare_much, bare_little, "ms")


@measure
def tokens(lab):
    return tenfold(lab, "tokens", "tokens", speech(200, 16, 16), speech(2000, 16, 16))


@measure
def file_size(lab):
    small, large = Load(100, 4, file_bytes=100_000), Load(40, 4, file_bytes=1_000_000)
    return tenfold(lab, "file size", "echo", small, large)


@measure
def fan_out(lab):
    small, large = Load(5, 1, "200", "done"), Load(1, 1, "2000", "done")
    return tenfold(lab, "fan-out", "fan_out", small, large)


@measure
async def stored(lab):
    for name, settings in [("SQLite", lambda _: {}), ("Postgres", with_postgres)]:
        async with (
            mesh(lab.broker, "echo", **settings(lab)) as many,
            mesh(lab.broker, "echo", **settings(lab)) as few,
        ):
            await many.apply(Load(10_000))
            await few.apply(Load(1000))
            costs = await medians(lab, "cpu_ms", (many, Load(200)), (few, Load(200)))
        yield Row(f"CPU with 10,000 conversations in {name}, against 1,000", *costs, "ms", 1.25)


@measure
async def listing(lab):
    """Straight on the storage, with all tasks in the name of one user."""

    async def fill(storage, count):
        due = iter(range(count))

        async def settle():
            for number in due:
                await storage.settle(request("hi", context=str(number)), Outcome("completed", DONE))

        await asyncio.gather(*(settle() for _ in range(50)))

    async def page_ms(storage, count):
        began = time.perf_counter()
        page, total = await storage.tasks("test", "ada")
        assert (len(page), total) == (50, count)
        return (time.perf_counter() - began) * 1000

    for name, url in [("SQLite", None), ("Postgres", lab.postgres.new_database)]:
        async with AsyncExitStack() as stack:
            sides = []
            for count in (100_000, 10_000):
                storage = make_storage(StorageSettings(database_url=url and url()), "A", "ns")
                await storage.open()
                stack.push_async_callback(storage.close)
                await fill(storage, count)
                sides.append((storage, count))
            rounds = [[await page_ms(*side) for side in sides] for _ in range(5 * lab.rounds)]
        times = map(median, zip(*rounds, strict=True))
        yield Row(f"A page of 100,000 tasks in {name}, against 10,000", *times, "ms", 2)


def stored_mb(url):
    """Before any vacuum, so dead rows count."""
    size = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
    return int(query(url, size)[0][0]) / 1e6


def database_pids(url):
    others = """SELECT pid FROM pg_stat_activity WHERE datname = current_database()
        AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""
    return [pid for (pid,) in query(url, others)]


@asynccontextmanager
async def on_postgres(lab, graph):
    """Gives the runtime and the bare graph, each with the URL of its own database."""
    settings, url = with_postgres(lab), lab.postgres.new_database()
    async with mesh(lab.broker, graph, **settings) as ours, bare(graph, url) as other:
        await other.apply(Load(0))  # waits for its tables
        yield [(ours, settings["SAM_DATABASE_URL"]), (other, url)]


async def growth_mb(sides, load):
    sizes = []
    for contender, url in sides:
        before = stored_mb(url)
        await contender.apply(load)
        sizes.append(stored_mb(url) - before)
    return sizes


@measure
async def long_chat(lab):
    load = Load(300, 1, "", "[0-9a-f]{2000}", context="long")
    async with on_postgres(lab, "chat") as sides:
        sizes = await growth_mb(sides, load)
        yield Row(
            "Postgres: stored by a chat of 300 turns, against the bare graph", *sizes, "MB", 0.05
        )
        for contender, url in sides:
            contender.pids += database_pids(url)
        costs = await medians(lab, "cpu_ms", *((each, replace(load, count=4)) for each, _ in sides))
    name = "Postgres: CPU of its next turns, against the bare graph"
    yield Row(name, *costs, "ms", 0.5)


@measure
async def tool_loop(lab):
    async with on_postgres(lab, "tool_loop") as sides:
        sizes = await growth_mb(sides, Load(1, 1, "200", "done"))
    yield Row("Postgres: stored by 200 tool steps, against the bare graph", *sizes, "MB", 0.05)


@measure
async def uploads(lab):
    """A peak never falls, so each round has new processes. Three rounds are enough."""
    load, peaks, costs = Load(40, 8, file_bytes=5_000_000), [], []
    for _ in range(min(lab.rounds, 3)):
        async with on_postgres(lab, "wait") as sides:
            costs.append([(await contender.measure(load)).cpu_ms for contender, _ in sides])
            peaks.append([contender.peak_mib for contender, _ in sides])
    peak, cost = (map(median, zip(*rounds, strict=True)) for rounds in (peaks, costs))
    yield Row("Peak memory under uploads of 5 MB, against the bare graph", *peak, "MiB", 1.3)
    yield Row("CPU per upload, against the bare graph", *cost, "ms", 2)


@measure
async def replicas(lab):
    """The longer wait leaves the machine idle enough to show what replicas cost each other."""
    for graph, seconds, each, target in [
        ("wait", WAIT_SECONDS, 200, 0.9),
        ("long_wait", LONG_WAIT_SECONDS, 40, None),
    ]:
        async with AsyncExitStack() as stack:
            pairs = []
            for count in (1, 2, 4):
                settings = with_postgres(lab) | {"SAM_MAX_CONCURRENT_REQUESTS": 10}
                group = await stack.enter_async_context(mesh(lab.broker, graph, count, **settings))
                # Callers that all start at once stay in step, and fight for the CPU in waves.
                pairs.append((group, Load(each * count, 20 * count, ramp_seconds=2 * seconds)))
            results = await rounds_of(lab.rounds, *pairs)
        one, two, four = medians_of(results, "per_second")
        for count, rate in ((2, two), (4, four)):
            name = f"Waits of {seconds} s on {count} replicas, against {count}x one"
            yield Row(name, rate, one * count, "/s", target, at_least=True)
        for field, name in [("machine_busy", "The machine's load"), ("stolen", "Its host's part")]:
            alone, _, crowded = medians_of(results, field)
            yield Row(f"{name} on those 4, against one", crowded, alone, "%")
