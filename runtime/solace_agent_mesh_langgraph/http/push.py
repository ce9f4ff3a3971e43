"""Push notifications: checks a task's `PushConfig`s, and posts its outcomes as they say.

A webhook is the server at a config's URL.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import httpx
from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_exponential

from .. import jsontext
from ..concurrency import BackgroundTasks
from ..engine.lifecycle import Engine
from ..engine.quota import Quota
from ..protocol.encoder import ENCODERS
from ..protocol.jsonrpc import PUSH_NOT_SUPPORTED, RpcError, require
from ..tasks import MAX_ID_LENGTH, PushConfig, Request, Requester

log = logging.getLogger(__name__)

MAX_CONFIGS = 10  # for one task
MAX_FIELD_LENGTH = 8000
CLOSE_SECONDS = 2
SETTLE_SECONDS = 2  # a healthy webhook has taken its notification by then
POST_SECONDS = 10
MAX_POSTS = 200  # first tries that are open at once; slow and repeated tries get as many again
_BYTES_PER_POST = 20_000  # beside its body


@dataclass(eq=False)
class _Post:
    """A holder for `Quota`, which shares connections among webhooks like slots among users."""

    user_id: str  # the webhook's host and port
    call_depth: int = 0
    waits_for_peer: bool = False
    is_retry: bool = False


class PushNotifier:
    def __init__(self, engine: Engine, hosts: tuple[str, ...]) -> None:
        self._engine, self._hosts = engine, hosts
        self._posting = BackgroundTasks()
        self._fresh, self._slow = Quota(MAX_POSTS), Quota(MAX_POSTS)
        self._unsent: dict[asyncio.Task[Any], tuple[float, int]] = {}  # since when, and its bytes

    def check_enabled(self) -> None:
        if not self._hosts:
            reason = "Push notifications are off. The agent's SAM_PUSH_ALLOW_LIST turns them on."
            raise RpcError(PUSH_NOT_SUPPORTED, reason)

    def check(self, config: PushConfig) -> None:
        self.check_enabled()
        require(self._allows(config.url), "the webhook's host is not in SAM_PUSH_ALLOW_LIST")
        require(len(config.id) <= MAX_ID_LENGTH, "the webhook's id is too long")
        for text in (config.token, config.scheme, config.credentials):
            fits = text.isascii() and text.isprintable() and text == text.strip()
            problem = "the webhook's token and credentials must fit in an HTTP header"
            require(fits and len(text) <= MAX_FIELD_LENGTH, problem)

    async def admit(self, task: Request, config: PushConfig) -> PushConfig:
        """Gives the config as it is to be stored, if the task has room for it."""
        config = replace(config, id=config.id or task.task_id)
        ids = {config.id, *await self._engine.push.push_configs(task)}
        require(len(ids) <= MAX_CONFIGS, f"a task takes {MAX_CONFIGS} webhooks")
        return config

    def notify(self, ended: Request) -> None:
        if self._hosts:
            self._posting.start(self._notify(ended.without_message()))

    async def _notify(self, ended: Request) -> None:
        stored = await self._engine.push.push_configs(ended)
        if configs := [each for each in stored.values() if self._allows(each.url)]:
            bodies = await self._bodies(ended, {each.version for each in configs})
            self._make_room(sum(map(len, bodies.values())) + _BYTES_PER_POST * len(configs))
            await asyncio.gather(*(self._post(each, bodies[each.version]) for each in configs))

    async def _bodies(self, ended: Request, versions: set[str]) -> dict[str, bytes]:
        turns = await self._engine.service.get(
            ended.task_id, Requester(ended.origin, ended.user_id)
        )
        ids = [turn.request.turn_id for turn in turns]
        del turns[ids.index(ended.turn_id) + 1 :]  # the next turn may have begun by now
        return {each: jsontext.encode(ENCODERS[each].task_event(turns)) for each in versions}

    def _make_room(self, size: int) -> None:
        """Counts the calling task's bytes, and gives up the oldest notifications past a budget."""
        task, now = asyncio.current_task(), time.monotonic()
        assert task
        self._unsent[task] = now, size
        task.add_done_callback(self._unsent.pop)
        excess = (
            sum(held for _, held in self._unsent.values()) - self._engine.admission.buffer_bytes
        )
        for other, (since, held) in self._unsent.items():
            if excess <= 0 or now - since <= SETTLE_SECONDS:
                return
            excess -= held
            if not other.cancelling() and other.cancel():
                log.warning("Gave up on a notification, since too many wait for their webhooks")

    async def close(self) -> None:
        await self._posting.close(CLOSE_SECONDS)
        if "_client" in vars(self):
            await self._client.aclose()

    @cached_property
    def _client(self) -> httpx.AsyncClient:
        """Follows no redirect, since a redirect could lead away from the allowed hosts."""
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)
        return httpx.AsyncClient(timeout=None, limits=limits, follow_redirects=False)

    async def _post(self, config: PushConfig, body: bytes) -> None:
        headers = {"Content-Type": "application/json"}
        if config.token:
            headers["X-A2A-Notification-Token"] = config.token
        if config.scheme and config.credentials:
            headers["Authorization"] = f"{config.scheme} {config.credentials}"

        url = httpx.URL(config.url)
        post = _Post(f"{url.host}:{url.port}")

        async def attempt() -> None:
            async with (
                self._connection_for(post),
                self._client.stream("POST", url, content=body, headers=headers) as response,
            ):
                response.raise_for_status()

        try:
            await _RETRYING.copy()(attempt)
        except (httpx.HTTPError, TimeoutError) as error:  # its text has the URL, with any key in it
            reason = _status(error) or type(error).__name__
            log.warning("Gave up on a notification to %s: %s", url.host, reason)

    @asynccontextmanager
    async def _connection_for(self, post: _Post) -> AsyncIterator[None]:
        """Keeps hung webhooks from using up the connections that healthy webhooks need.

        A first try that takes long moves to the quota of slow tries, or times out if that is full.
        """

        def move() -> None:
            self._fresh.give_back(post)
            if not self._slow.try_take(post) and not deadline.expired():
                deadline.reschedule(0)

        await (self._slow if post.is_retry else self._fresh).take(post)
        post.is_retry = True
        timer = asyncio.get_running_loop().call_later(SETTLE_SECONDS, move)
        try:
            async with asyncio.timeout(POST_SECONDS) as deadline:
                yield
        finally:
            timer.cancel()
            self._fresh.give_back(post)
            self._slow.give_back(post)

    def _allows(self, text: str) -> bool:
        try:
            url = httpx.URL(text)
        except (httpx.InvalidURL, ValueError):
            return False
        host = url.raw_host.decode()
        port = url.port or (443 if url.scheme == "https" else 80)
        if url.scheme not in ("http", "https") or not host or url.userinfo or port > 65535:
            return False
        names = (host, f"{host}:{port}")
        return any(fnmatchcase(name, pattern) for name in names for pattern in self._hosts)


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None


def _is_transient(error: BaseException) -> bool:
    status = _status(error) or 0
    is_network = isinstance(error, httpx.TransportError | TimeoutError)
    return is_network or status in (408, 429) or status >= 500


_RETRYING = AsyncRetrying(
    retry=retry_if_exception(_is_transient),
    wait=wait_exponential(multiplier=0.5),
    stop=stop_after_attempt(7),
    reraise=True,
)
