"""The processes that are measured, and the clients that load them."""

import asyncio
import json
import os
import re
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

from tests.support.broker import free_port
from tests.support.exchange import message_parts
from tests.support.fixtures import Site
from tests.support.mesh import MeshCaller, new_id
from tests.support.signing import Gateway

HERE = Path(__file__).parent
# What SAM's Web UI gateway sends with every request.
GATEWAY = {
    "clientId": "webui",
    "a2aUserConfig": {"user_profile": {"id": "ada", "name": "Ada", "email": "ada@example.com"}},
    "gatewayCapabilities": {"interactive_user_input": True},
}


@dataclass(frozen=True)
class Load:
    count: int
    in_flight: int = 32
    text: str = "hello"  # if empty, 500 random characters
    answer: str = "hello"  # a regular expression
    context: str | None = None  # by default, each request starts a conversation
    file_bytes: int = 0
    ramp_seconds: float = 0  # over which the callers join


@dataclass(frozen=True)
class Result:
    cpu_ms: float  # of the server, for each request
    per_second: float
    first_token_ms: float
    machine_busy: float  # per cent of all cores
    stolen: float  # the part of that which a virtual machine's host took


@dataclass
class Contender:
    pids: list[int]
    apply: object  # runs a load, checks every answer, and gives the seconds to each first token
    launched_at: float

    async def measure(self, load):
        psutil.cpu_times_percent()
        cpu, began = self._cpu(), time.perf_counter()
        firsts = await self.apply(load)
        elapsed = time.perf_counter() - began
        cpu_ms = (self._cpu() - cpu) * 1000 / load.count
        machine = psutil.cpu_times_percent()
        shares = 100 - machine.idle, getattr(machine, "steal", 0)
        return Result(cpu_ms, load.count / elapsed, median(firsts) * 1000, *shares)

    @property
    def memory_mib(self):
        return sum(psutil.Process(pid).memory_info().rss for pid in self.pids) / 2**20

    @property
    def written_mb(self):
        """All that it has handed to the system, for sockets and its log too."""
        return psutil.Process(self.pids[0]).io_counters().write_chars / 1e6

    @property
    def peak_mib(self):
        """Only Linux keeps this figure."""
        status = Path(f"/proc/{self.pids[0]}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def _cpu(self):
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in self.pids)


@contextmanager
def own_core(pids):
    """Gives these processes one core, and the callers, the broker and Postgres all the others.

    A process that shares a core loses its caches, and then takes up to a fifth more CPU.
    """
    cores = os.sched_getaffinity(0)

    def place(measured, others):
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, measured if process.pid in pids else others)

    place({min(cores)}, cores - {min(cores)})
    try:
        yield
    finally:
        place(cores, cores)


async def _concurrently(load, make_asker):
    due = iter(range(load.count))

    async def work(number):
        await asyncio.sleep(load.ramp_seconds * number / load.in_flight)
        async with make_asker() as ask:
            return [await ask(load) for _ in due]

    workers = await asyncio.gather(*map(work, range(load.in_flight)))
    return [each for worker in workers for each in worker]


@asynccontextmanager
async def _script(*arguments):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, cwd=HERE, stdin=pipe, stdout=pipe, limit=2**24
    )
    try:
        yield process
    finally:
        process.kill()
        await process.wait()


@asynccontextmanager
async def bare(graph, database=None):
    """`database` is a Postgres URL or a file for SQLite, by default a temporary one."""
    launched_at = time.perf_counter()
    async with AsyncExitStack() as stack:
        database = database or Path(stack.enter_context(TemporaryDirectory()), "bare.sqlite")
        process = await stack.enter_async_context(_script("bare.py", graph, database))

        async def apply(load):
            process.stdin.write(json.dumps(asdict(load)).encode() + b"\n")
            return json.loads(await process.stdout.readline())

        yield Contender([process.pid], apply, launched_at)


class TimingCaller(MeshCaller):
    """Wakes on each message rather than by polling, which would blur the times."""

    listening = True
    gateway = None  # which signs each request, if trust is on

    def _on_message(self, message):
        if not self.listening:  # killing one replica makes the others repeat its last replies
            return
        exchange = self._exchanges[message.topic.rpartition("/")[2]]
        super()._on_message(message)
        if not hasattr(exchange, "first_text_at") and exchange.deltas:
            exchange.first_text_at = time.perf_counter()
        if exchange.replies:
            del self._exchanges[message.topic.rpartition("/")[2]]
            _done(exchange).set()

    async def timed(self, load):
        files = [("blob", "application/octet-stream", bytes(load.file_bytes))]
        task_id = new_id("gdk-task-")
        proof = self.gateway.proof(task_id) if self.gateway else {}
        began = time.perf_counter()
        asked = await self.send(
            load.text or os.urandom(250).hex(),
            context=load.context,
            files=files * bool(load.file_bytes),
            task_id=task_id,
            properties=GATEWAY | proof,
        )
        await _done(asked).wait()
        assert asked.text == "".join(asked.deltas), asked.replies
        assert re.fullmatch(load.answer, asked.text), asked.replies
        return asked.first_text_at - began


def _done(exchange):
    return vars(exchange).setdefault("done", asyncio.Event())


@asynccontextmanager
async def mesh(broker_url, graph, replicas=1, **env):
    site = Site(broker_url)
    options = {"directory": HERE, "fresh": True, **env}
    agents = [site.process(f"graphs.py:{graph}", **options) for _ in range(replicas)]
    async with TimingCaller(broker_url, site.namespace, "Bench") as caller:
        announced = asyncio.Queue()
        await caller.connection.subscribe([f"{caller.base}/discovery/>"], announced.put_nowait)
        launched_at = time.perf_counter()
        pids = [agent.launch().process.pid for agent in agents]

        @asynccontextmanager
        async def asker():
            yield caller.timed

        try:
            instances = set()
            while len(instances) < replicas:
                card = await asyncio.wait_for(announced.get(), 60)
                instances.add(card.properties["instance_id"])
            if env.get("TRUST_MANAGER_ENABLED"):
                caller.gateway = Gateway(caller)
                caller.gateway.announce()
            yield Contender(pids, lambda load: _concurrently(load, asker), launched_at)
        finally:
            caller.listening = False
            for agent in agents:
                agent.kill()


@asynccontextmanager
async def http(provider=None):
    port = free_port()
    env = {"SAM_TRANSPORTS": "http", "SAM_HTTP_PORT": port}
    if provider:
        env |= {"SAM_HTTP_OIDC_ISSUER": provider.url, "SAM_HTTP_OIDC_AUDIENCE": "tester"}
    agent = Site("").process("graphs.py:echo", directory=HERE, fresh=True, **env).launch()
    try:
        yield await _over_http(agent.process.pid, port, provider and provider.token(exp=3600))
    finally:
        agent.kill()


@asynccontextmanager
async def adapter():
    port = free_port()
    async with _script("adapter.py", str(port)) as process:
        yield await _over_http(process.pid, port)


async def _over_http(pid, port, token=None):
    """The client is bare sockets, since an HTTP library would cost more than the server."""

    @asynccontextmanager
    async def asker():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)

        async def ask(load):
            began = time.perf_counter()
            writer.write(_post(port, load.text, token))
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = int(head.partition(b"content-length:")[2].split()[0])
            task = json.loads(await reader.readexactly(length))["result"]
            assert task["status"]["state"] == "completed", task
            assert task["artifacts"][-1]["parts"][0]["text"] == load.answer, task
            return time.perf_counter() - began

        yield ask
        writer.close()

    for _ in range(300):
        try:
            await _concurrently(Load(1, 1), asker)
            break
        except (OSError, KeyError):  # not listening yet, or not ready
            await asyncio.sleep(0.1)
    return Contender([pid], lambda load: _concurrently(load, asker), 0)


def _post(port, text, token):
    message = {
        "kind": "message",
        "role": "user",
        "messageId": new_id(),
        "parts": message_parts(text),
    }
    params = {"message": message, "configuration": {"blocking": True}}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": params})
    head = f"POST / HTTP/1.1\r\nhost: 127.0.0.1:{port}\r\ncontent-type: application/json\r\n"
    head += f"authorization: Bearer {token}\r\n" if token else ""
    return f"{head}content-length: {len(body)}\r\n\r\n{body}".encode()
