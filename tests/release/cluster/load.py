"""Callers on both transports, each of whom keeps one conversation going through every fault."""

import asyncio
import itertools
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import httpx

from tests.support.exchange import Exchange, until
from tests.support.http import HttpCaller

MESH_CALLERS = 6
HTTP_CALLERS = list(itertools.product([True, False], repeat=2))  # stream, keep alive
# A connection into a pod that has vanished gives no error, only silence.
HTTP_PATIENCE_SECONDS = 20


@dataclass
class Request:
    transport: str
    conversation: str
    turn: int
    phase: str  # the one in which it was sent
    exchange: Exchange | None = None
    retries: list[tuple[str, str]] = field(default_factory=list)  # the phase, and why

    @property
    def text(self):
        return f"{self.conversation}-turn{self.turn}"

    def problem(self):
        replies = self.exchange.replies if self.exchange else []
        if not replies:
            return f"{self.text} was lost"
        if any(reply != replies[0] for reply in replies):
            return f"{self.text} has two outcomes: {replies}"
        # The count shows that no earlier turn went missing or was added twice.
        right = ("completed", f"{self.text} after {2 * self.turn + 1}")
        if "result" not in replies[0] or (self.exchange.state, self.exchange.text) != right:
            return f"{self.text} has the wrong outcome: {replies[0]}"
        return None


class Load:
    def __init__(self, mesh, url=None, token=None):
        """With no URL, there are only callers on the mesh."""
        self.phase, self.token = "start", token
        self.requests = []
        self._mesh, self._url = mesh, url
        self._turns = {}  # how many each conversation has finished
        self._stopping = False

    @asynccontextmanager
    async def running(self):
        async with asyncio.TaskGroup() as callers:
            for number in range(MESH_CALLERS):
                callers.create_task(self._talk_on_the_mesh(f"mesh{number}"))
            for stream, keep_alive in HTTP_CALLERS if self._url else ():
                name = f"http-{'stream' if stream else 'send'}-{'kept' if keep_alive else 'new'}"
                callers.create_task(self._talk_over_http(name, stream, keep_alive))
            yield self
            await self.caught_up()
            self._stopping = True

    async def caught_up(self, transport="", timeout=120):
        """Waits until each caller has the answer to a request that it has not yet sent."""
        goals = {name: n + 2 for name, n in self._turns.items() if name.startswith(transport)}

        def behind():
            return [name for name, goal in goals.items() if self._turns[name] < goal]

        try:
            await until(lambda: not behind(), timeout)
        except AssertionError:
            last = {each.conversation: each for each in self.requests}
            raise AssertionError(f"No answer to {[last[name] for name in behind()]}") from None

    def problems(self, ledger):
        for request in self.requests:
            if problem := request.problem() or ledger.problem(request.text):
                yield f"{request.phase}: {problem}"

    def _requests(self, transport, conversation):
        for turn in itertools.count():
            self._turns[conversation] = turn
            if self._stopping:
                return
            self.requests.append(Request(transport, conversation, turn, self.phase))
            yield self.requests[-1]

    async def _talk_on_the_mesh(self, name):
        """Sends each request once, as SAM does."""
        for request in self._requests("mesh", name):
            request.exchange = await self._mesh.send(request.text, context=name)
            while not request.exchange.replies:
                await asyncio.sleep(0.05)

    async def _talk_over_http(self, name, stream, keep_alive):
        """After a failure, sends the same message on a new connection, as the manual says."""
        requests = self._requests("http", name)
        request = next(requests)
        while request:
            async with HttpCaller(self._url) as caller:
                while request and not (failure := await self._post(caller, request, stream)):
                    request = next(requests, None)
                    if not keep_alive:
                        break
            if failure:
                request.retries.append((self.phase, failure))
                await asyncio.sleep(1)

    async def _post(self, caller, request, stream):
        """Gives the reason to try again, if there is one."""
        try:
            async with asyncio.timeout(HTTP_PATIENCE_SECONDS):
                exchange = await caller.send(
                    request.text,
                    context=request.conversation,
                    message_id=request.text,
                    stream=stream,
                    headers={"Authorization": f"Bearer {self.token}"},
                )
                await exchange.reader
        except (httpx.TransportError, TimeoutError) as error:
            return type(error).__name__
        if exchange.response.status_code == 503:
            return "503"
        if not exchange.replies or (
            "result" in exchange.replies[0] and exchange.state in ("submitted", "working")
        ):
            return "unfinished"
        request.exchange = exchange
        return None
