"""Calls an A2A agent over HTTP, in version 1.0 or 0.3 as its card says."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any

import httpx
from a2a import types as a2a
from a2a.client.card_resolver import parse_agent_card
from google.protobuf.json_format import ParseError

from ..auth.oauth import TokenSource
from ..engine.channel import Status
from ..engine.turn import ActiveTurn
from ..errors import SetupError
from ..graph.interrupts.consent import consent
from ..protocol.decoder import Refused, RemoteTask
from ..protocol.jsonrpc import Json
from ..protocol.methods import CARD_PATHS
from ..protocol.parts import Form, data_part, write_parts
from ..tasks import Content
from .bindings import BINDINGS, Binding, is_old
from .call import PeerCall, PeerError, Reply, attempts
from .calling_agent import trace_context

CANCEL_SECONDS = 2
FIRST_POLL_SECONDS, SLOWEST_POLL_SECONDS = 0.03, 2.0
_TRANSIENT_STATUSES = (408, 429, 502, 503, 504)
_WRONG_PATH_STATUSES = (301, 307, 308, 404, 405)
_MALFORMED = (ParseError, ValueError, KeyError, TypeError, AttributeError)
_FAULTS = (Refused, httpx.HTTPError, httpx.InvalidURL, *_MALFORMED)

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
            headers={**trace_context(turn), **call.headers},
            auth=RenewingAuth(call.tokens) if call.tokens else None,
            timeout=httpx.Timeout(None, connect=10),
            verify=_SSL_CONTEXT,
        ) as http:
            yield _Exchange(call, turn, http)
    except _FAULTS as error:
        raise PeerError(f"{call.agent} {_explain(error)}") from error


class _Exchange:
    """One call: finds the agent by its card, sends the message and follows the task."""

    def __init__(self, call: PeerCall, turn: ActiveTurn | None, http: httpx.AsyncClient) -> None:
        self._call, self._turn, self._http = call, turn, http
        self._bindings: list[Binding] = []  # one for each path at which the agent may be
        self._streaming = False
        self._task = RemoteTask()
        self._pause = FIRST_POLL_SECONDS

    async def reply(self) -> Reply:
        try:
            while not self._task.settled:
                # Each poll has its own retries, so that a long task survives many small faults.
                await attempts(self._call.retries, _is_transient)(self._reach, self._advance)
            return _reply(self._call.agent, self._task)
        except BaseException:
            if not (self._turn and self._turn.goes_on_elsewhere):
                await self.cancel()
            raise

    async def _reach(self, act: Callable[[Binding], Awaitable[object]]) -> object:
        """Tries `act` at each possible path, and forgets the paths at which no agent answers."""
        self._bindings = self._bindings or await self._connect()
        while len(self._bindings) > 1 and not self._task.id:
            try:
                return await act(self._bindings[0])
            except httpx.HTTPStatusError as error:
                if error.response.status_code not in _WRONG_PATH_STATUSES:
                    raise
                del self._bindings[0]
        return await act(self._bindings[0])

    async def _advance(self, binding: Binding) -> None:
        if self._task.id:  # the message has arrived, and is never sent again
            await asyncio.sleep(self._pause)
            self._pause = min(self._pause * 1.5, SLOWEST_POLL_SECONDS)
            self._task.update(await binding.get(self._task.id))
            return
        events = binding.send(
            _message(self._call, binding.version),
            streaming=self._streaming,
            # A new task is polled, so that its id is known early enough to cancel it. An answer
            # blocks: its task's id is known, and a poll could still find the old question.
            blocking=self._streaming or bool(self._call.answering),
        )
        async with contextlib.aclosing(events):
            async for event in events:
                if self._task.update(event):
                    if self._task.settled:
                        return
                    if self._turn and (progress := self._task.progress):
                        self._turn.emit(Status(progress))
        if not (self._task.id or self._task.settled):
            raise httpx.RemoteProtocolError("the stream ended with no task")

    async def _connect(self) -> list[Binding]:
        url = httpx.URL(self._call.target)
        card = await self._card(url)
        self._streaming = card.capabilities.streaming
        known = [each for each in card.supported_interfaces if each.protocol_binding in BINDINGS]
        interface = min(known, key=is_old)  # a `ValueError` if there is none
        binding = BINDINGS[interface.protocol_binding]
        return [binding(self._http, each) for each in _readdressed(interface, url)]

    async def _card(self, url: httpx.URL) -> a2a.AgentCard:
        base = url.path.rstrip("/")
        for path in [base] if base.endswith(".json") else [base + each for each in CARD_PATHS]:
            if card := await self._card_at(url.copy_with(path=path)):
                return card
        # A2A puts the card at the origin. But a host may have many agents, and that card is this
        # agent's only as far as it names the given path.
        for path in CARD_PATHS if base and not base.endswith(".json") else ():
            if card := await self._card_at(url.copy_with(path=path)):
                for each in list(card.supported_interfaces):
                    if not f"{httpx.URL(each.url).path}/".startswith(f"{base}/"):
                        card.supported_interfaces.remove(each)
                if card.supported_interfaces:
                    return card
        raise PeerError(f"{self._call.agent} has no agent card. Give its base URL, or its card's.")

    async def _card_at(self, url: httpx.URL) -> a2a.AgentCard | None:
        response = await self._http.get(url)
        if response.status_code in (404, 405):
            return None
        return parse_agent_card(response.raise_for_status().json())

    async def cancel(self) -> None:
        task_id = self._task.id or (self._call.answering and self._call.answering.task_id)
        if task_id and not self._task.settled:
            with contextlib.suppress(*_FAULTS, PeerError, TimeoutError):
                async with asyncio.timeout(CANCEL_SECONDS):
                    await self._reach(lambda binding: binding.cancel(task_id))


def _message(call: PeerCall, form: Form) -> Json:
    asked = call.answering
    responses = asked and _adk_responses(asked, call.content, form)
    message = {
        "messageId": call.message_id,
        "contextId": call.context_id,
        "taskId": asked and asked.task_id,
        "parts": responses or write_parts(call.content, form),
        "metadata": {"callDepth": call.depth, **call.intent, **call.budget},
    }
    return {name: value for name, value in message.items() if value}


def _adk_responses(question: Reply, answer: Content, form: Form) -> list[Json]:
    """An agent of Google's ADK asks by a tool call, and takes only that call's result."""
    calls = [
        value
        for value in question.data
        if isinstance(value, dict) and value.get("id") in question.question_ids and "name" in value
    ]
    results = (
        {"id": call["id"], "name": call["name"], "response": _adk_result(call["name"], answer)}
        for call in calls
    )
    return [data_part(r, form) | {"metadata": {"adk_type": "function_response"}} for r in results]


def _adk_result(tool: str, answer: Content) -> Json:
    value: Any = answer.data[0] if answer.data else answer.text
    if isinstance(value, dict):
        return value
    if tool == "adk_request_confirmation":
        return {"confirmed": (consent(value) if isinstance(value, str) else value) is True}
    return {"result": value}


def _reply(agent: str, task: RemoteTask) -> Reply:
    answer, question_ids = task.answer(), [str(call["id"]) for call in task.open_calls()]
    ids = task.id or None, task.context_id or None, question_ids
    return Reply(agent, task.state, answer.text, answer.data, answer.files, *ids)


def _readdressed(interface: a2a.AgentInterface, given: httpx.URL) -> list[a2a.AgentInterface]:
    """The interface at each address to try. All are on the given host, which alone gets our token.

    If the card names another host, its path may be a proxy's, so the given path is tried first.
    """
    base = given.path.partition("/.well-known/")[0].rstrip("/")
    named = httpx.URL(interface.url)
    elsewhere = (named.scheme, named.netloc) != (given.scheme, given.netloc)
    paths = [base or "/", f"{base}/"] if elsewhere and not base.endswith(".json") else []
    interfaces = []
    for path in dict.fromkeys([*paths, named.path]):
        interfaces.append(moved := copy.deepcopy(interface))
        moved.url = str(given.copy_with(path=path, query=named.query or given.query or None))
    return interfaces


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in _TRANSIENT_STATUSES
    return isinstance(
        error, httpx.NetworkError | httpx.TimeoutException | httpx.RemoteProtocolError
    )


def _explain(error: Exception) -> str:
    """The client's own messages quote URLs and headers, which may be secret."""
    if isinstance(error, httpx.HTTPStatusError):
        status = error.response.status_code
        hint = " Check the token and headers." if status in (401, 403) else ""
        return f"answered HTTP {status} {error.response.reason_phrase}.{hint}"
    if isinstance(error, httpx.ConnectError):
        return f"cannot be reached: {str(error).rstrip('.')}."
    if isinstance(error, httpx.LocalProtocolError | UnicodeEncodeError):
        return "was not called: the token or a header has a character that HTTP does not allow."
    if isinstance(error, httpx.HTTPError):
        return f"cannot be reached: {type(error).__name__}."
    if isinstance(error, Refused):
        return f"answered with an error: {str(error)[:1000]}"
    if isinstance(error, httpx.InvalidURL):
        return "is not a valid URL."
    return "does not speak A2A 1.0 or 0.3 over JSON-RPC or HTTP+JSON."


class RenewingAuth(httpx.Auth):
    """Logs in with a token that is renewed."""

    def __init__(self, tokens: TokenSource) -> None:
        self._tokens = tokens

    async def async_auth_flow(
        self, request: httpx.Request
    ) -> AsyncGenerator[httpx.Request, httpx.Response]:
        """A token that the peer refuses may have been revoked, so a new token gets one try."""
        for get in (self._tokens.current, self._tokens.renew):
            try:
                request.headers["Authorization"] = f"Bearer {await get()}"
            except SetupError as error:
                raise PeerError(str(error)) from None
            if (yield request).status_code != 401:
                return
