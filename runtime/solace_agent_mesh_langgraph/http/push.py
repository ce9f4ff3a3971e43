"""Push notifications: where a task's outcomes go, and sending them there."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from functools import cached_property

import httpx
from a2a.utils.errors import PushNotificationNotSupportedError
from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_exponential

from .. import jsontext
from ..storage.contract import TaskStorage
from ..tasks import MAX_ID_LENGTH, Content, Outcome, Request, TurnRecord
from .calls import Webhook, require
from .versions import DIALECTS

log = logging.getLogger(__name__)

ORIGIN = "webhook"
MAX_WEBHOOKS = 10  # for one task
MAX_CHANGES = 100
MAX_FIELD_LENGTH = 8000


class Webhooks:
    """Each change is a record in the task's conversation, under an origin that no caller reads.

    So every replica sees a task's webhooks, and they expire and are erased with it.
    """

    def __init__(self, store: TaskStorage, hosts: tuple[str, ...]) -> None:
        self.enabled = bool(hosts)
        self._store, self._hosts = store, hosts

    def check_enabled(self) -> None:
        if not self.enabled:
            raise PushNotificationNotSupportedError(
                "Push notifications are off. The agent's SAM_PUSH_ALLOW_LIST turns them on."
            )

    def check(self, webhook: Webhook) -> None:
        self.check_enabled()
        require(self._allows(webhook.url), "the webhook's host is not in SAM_PUSH_ALLOW_LIST")
        require(len(webhook.id) <= MAX_ID_LENGTH, "the webhook's id is too long")
        for text in (webhook.token, webhook.scheme, webhook.credentials):
            fits = text.isascii() and text.isprintable() and text == text.strip()
            problem = "the webhook's token and credentials must fit in an HTTP header"
            require(fits and len(text) <= MAX_FIELD_LENGTH, problem)

    async def of(self, task: Request) -> dict[str, Webhook]:
        return _replay(await self._changes(task))

    async def set(self, task: Request, webhook: Webhook) -> Webhook:
        webhook = replace(webhook, id=webhook.id or task.task_id)
        changes = await self._changes(task)
        current = _replay(changes)
        if current.get(webhook.id) != webhook:
            room = len(current.keys() | {webhook.id}) <= MAX_WEBHOOKS and len(changes) < MAX_CHANGES
            require(room, f"a task takes {MAX_WEBHOOKS} webhooks, and {MAX_CHANGES} changes")
            await self._record(task, asdict(webhook))
        return webhook

    async def delete(self, task: Request, webhook_id: str) -> None:
        if webhook_id in await self.of(task):
            await self._record(task, {"id": webhook_id})

    async def notify(
        self, task: Request, load: Callable[[str], Awaitable[list[TurnRecord]]]
    ) -> None:
        if webhooks := [each for each in (await self.of(task)).values() if self._allows(each.url)]:
            turns = await load(task.task_id)
            ids = [turn.request.turn_id for turn in turns]
            del turns[ids.index(task.turn_id) + 1 :]  # the next turn may have begun by now
            await asyncio.gather(*(self._post(webhook, turns) for webhook in webhooks))

    async def close(self) -> None:
        if "_client" in vars(self):
            await self._client.aclose()

    @cached_property
    def _client(self) -> httpx.AsyncClient:
        """It follows no redirect, which could lead away from the allowed hosts."""
        return httpx.AsyncClient(timeout=10, follow_redirects=False)

    async def _post(self, webhook: Webhook, turns: list[TurnRecord]) -> None:
        dialect = DIALECTS[webhook.version]
        body = jsontext.encode(dialect.event("task", dialect.task(turns, 0)))
        headers = {"Content-Type": "application/json"}
        if webhook.token:
            headers["X-A2A-Notification-Token"] = webhook.token
        if webhook.scheme and webhook.credentials:
            headers["Authorization"] = f"{webhook.scheme} {webhook.credentials}"

        async def attempt() -> None:
            async with self._client.stream("POST", webhook.url, content=body, headers=headers) as r:
                r.raise_for_status()

        try:
            await _RETRYING.copy()(attempt)
        except httpx.HTTPError as error:  # its text has the URL, which can hold a key
            reason = _status(error) or type(error).__name__
            log.warning("Gave up on a notification to %s: %s", httpx.URL(webhook.url).host, reason)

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

    async def _changes(self, task: Request) -> list[TurnRecord]:
        found = await self._store.turns(_key(task))
        return [each for each in found if each.request.origin == ORIGIN]

    async def _record(self, task: Request, change: dict[str, str]) -> None:
        record = Request(
            task_id=_key(task),
            context_id=task.context_id,
            message_id=uuid.uuid4().hex,
            user_id=task.user_id,
            content=Content(),
            origin=ORIGIN,
            route=change,
        )
        await self._store.settle(record, Outcome("completed", Content()))


def _key(task: Request) -> str:
    return f"webhooks of {task.task_id}"


def _replay(changes: list[TurnRecord]) -> dict[str, Webhook]:
    latest = {each.request.route["id"]: each.request.route for each in changes}
    return {name: Webhook(**fields) for name, fields in latest.items() if "url" in fields}


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None


def _is_passing(error: BaseException) -> bool:
    status = _status(error) or 0
    return isinstance(error, httpx.TransportError) or status in (408, 429) or status >= 500


_RETRYING = AsyncRetrying(
    retry=retry_if_exception(_is_passing),
    wait=wait_exponential(multiplier=0.5),
    stop=stop_after_attempt(7),
    reraise=True,
)
