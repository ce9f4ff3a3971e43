"""Calls an A2A agent over HTTP, in version 1.0 or 0.3 as its card says."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import httpx
from a2a import types as a2a
from a2a.client import Client, ClientConfig, ClientFactory
from a2a.client.card_resolver import parse_agent_card
from a2a.utils.errors import A2AError
from google.protobuf.json_format import ParseError

from ..engine.events import Status
from ..engine.turn import ActiveTurn
from . import lineage
from .call import PeerCall, PeerError, Reply
from .remote_task import RemoteTask, message_of
from .retrying import attempts

CANCEL_SECONDS = 2
_CARD_PATHS = ("/.well-known/agent-card.json", "/.well-known/agent.json")
_TRANSIENT_STATUSES = (408, 429, 502, 503, 504)
_WRONG_PATH_STATUSES = (301, 307, 308, 404, 405)
_FAULTS = (A2AError, httpx.HTTPError, httpx.InvalidURL, ParseError, ValueError, KeyError, TypeError)

_SSL_CONTEXT = httpx.create_ssl_context()  # once, since reading the CAs is slow


async def send(call: PeerCall, turn: ActiveTurn | None) -> Reply:
    async with _exchange(call, turn) as exchange:
        return await exchange.reply()


async def withdraw(call: PeerCall, turn: ActiveTurn) -> None:
    async with _exchange(call, turn) as exchange:
        await exchange.cancel()


@contextlib.asynccontextmanager
async def _exchange(call: PeerCall, turn: ActiveTurn | None) -> AsyncIterator["_Exchange"]:
    try:
        async with httpx.AsyncClient(
            headers={**lineage.trace_context(turn), **call.headers},
            timeout=httpx.Timeout(None, connect=10),
            verify=_SSL_CONTEXT,
        ) as http:
            yield _Exchange(call, turn, http)
    except _FAULTS as error:
        raise PeerError(f"{call.agent} {_explain(error)}") from error


class _Exchange:
    def __init__(self, call: PeerCall, turn: ActiveTurn | None, http: httpx.AsyncClient) -> None:
        self._call, self._turn, self._http = call, turn, http
        self._clients: list[Client] = []  # one for each path at which the agent may be
        self._task = RemoteTask()

    async def reply(self) -> Reply:
        try:
            while not self._task.settled:
                # Each poll has its own retries, so that a long task survives many small faults.
                await attempts(self._call.retries, _is_transient)(self._reach, self._advance)
            return self._task.reply(self._call.agent)
        except BaseException:
            if not (self._turn and self._turn.goes_on_elsewhere):
                await self.cancel()
            raise

    async def _reach(self, act: Callable[[Client], Awaitable[object]]) -> object:
        self._clients = self._clients or await self._connect()
        while len(self._clients) > 1 and not self._task.id:
            try:
                return await act(self._clients[0])
            except _FAULTS as error:
                if _status(error) not in _WRONG_PATH_STATUSES:
                    raise
                del self._clients[0]
        return await act(self._clients[0])

    async def _advance(self, client: Client) -> None:
        if self._task.id:  # the message has arrived, and is never sent again
            await asyncio.sleep(self._task.next_pause())
            self._task.replace(await client.get_task(a2a.GetTaskRequest(id=self._task.id)))
            return
        request = a2a.SendMessageRequest(message=message_of(self._call))
        events: Any = client.send_message(request)
        async with contextlib.aclosing(events):
            async for event in events:
                self._task.update(event)
                if event.HasField("status_update"):
                    if self._task.settled:
                        return
                    if self._turn and (progress := self._task.progress):
                        self._turn.emit(Status(progress))
        if not (self._task.id or self._task.settled):
            raise httpx.RemoteProtocolError("the stream ended with no task")

    async def _connect(self) -> list[Client]:
        url = httpx.URL(self._call.target)
        card = await self._card(url)
        config = ClientConfig(
            httpx_client=self._http,
            supported_protocol_bindings=["JSONRPC", "HTTP+JSON"],
            # Cancelling needs the task's id early. But an answer has it, and a poll would find the
            # old question.
            polling=not card.capabilities.streaming and not self._call.answering,
        )
        return [ClientFactory(config).create(each) for each in _readdressed(card, url)]

    async def _card(self, url: httpx.URL) -> a2a.AgentCard:
        base = url.path.rstrip("/")
        for path in [base] if base.endswith(".json") else [base + each for each in _CARD_PATHS]:
            response = await self._http.get(url.copy_with(path=path))
            if response.status_code != 404:
                return parse_agent_card(response.raise_for_status().json())
        raise PeerError(f"{self._call.agent} has no agent card. Give its base URL, or its card's.")

    async def cancel(self) -> None:
        task_id = self._task.id or (self._call.answering and self._call.answering.task_id)
        if task_id and not self._task.settled:
            with contextlib.suppress(*_FAULTS, PeerError, TimeoutError):
                async with asyncio.timeout(CANCEL_SECONDS):
                    request = a2a.CancelTaskRequest(id=task_id)
                    await self._reach(lambda client: client.cancel_task(request))


def _readdressed(card: a2a.AgentCard, given: httpx.URL) -> list[a2a.AgentCard]:
    """The card with each address to try. None leaves the given host, which alone gets our token.

    A card that names another host has the path of a proxy, or else the agent's true one.
    """
    base = given.path.partition("/.well-known/")[0].rstrip("/")
    cards: list[a2a.AgentCard] = []
    for path in (None,) if base.endswith(".json") else (base or "/", f"{base}/", None):
        moved = copy.deepcopy(card)
        for interface in moved.supported_interfaces:
            if interface.url.startswith("http"):
                named = httpx.URL(interface.url)
                elsewhere = (named.scheme, named.netloc) != (given.scheme, given.netloc)
                chosen = path if path and elsewhere else named.path
                query = named.query or given.query or None
                interface.url = str(given.copy_with(path=chosen, query=query))
        if moved not in cards:
            cards.append(moved)
    return cards


def _status(error: BaseException) -> int | None:
    cause = _http_cause(error)
    return cause.response.status_code if isinstance(cause, httpx.HTTPStatusError) else None


def _http_cause(error: BaseException | None) -> httpx.HTTPError | None:
    if error is None or isinstance(error, httpx.HTTPError):
        return error
    return _http_cause(error.__cause__)


def _is_transient(error: BaseException) -> bool:
    cause = _http_cause(error) if isinstance(error, Exception) else None
    if isinstance(cause, httpx.HTTPStatusError):
        return cause.response.status_code in _TRANSIENT_STATUSES
    return isinstance(
        cause, httpx.NetworkError | httpx.TimeoutException | httpx.RemoteProtocolError
    )


def _explain(error: Exception) -> str:
    """The client's own messages quote URLs and headers, which may be secret."""
    cause = _http_cause(error)
    if isinstance(cause, httpx.HTTPStatusError):
        status = cause.response.status_code
        hint = " Check the token and headers." if status in (401, 403) else ""
        return f"answered HTTP {status} {cause.response.reason_phrase}.{hint}"
    if isinstance(cause, httpx.ConnectError):
        return f"cannot be reached: {str(cause).rstrip('.')}."
    if isinstance(cause, httpx.LocalProtocolError) or isinstance(error, UnicodeEncodeError):
        return "was not called: the token or a header has a character that HTTP does not allow."
    if cause:
        return f"cannot be reached: {type(cause).__name__}."
    if isinstance(error, A2AError):
        return f"answered with an error: {str(error)[:1000]}"
    if isinstance(error, httpx.InvalidURL):
        return "is not a valid URL."
    return "does not speak A2A 1.0 or 0.3 over JSON-RPC or HTTP+JSON."
