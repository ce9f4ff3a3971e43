"""HTTP as the engine sees it: a transport to start and stop, its requests, and their channel."""

import hmac
import json
import logging
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ..agent.definition import Agent
from ..engine.answers import answer_to
from ..engine.lifecycle import Engine
from ..engine.subscriptions import SubscriberChannel
from ..errors import Busy, SetupError
from ..protocol.encoder import message_id_of
from ..protocol.jsonrpc import UNSUPPORTED_OPERATION, RpcError, require
from ..protocol.methods import SendMessage
from ..settings.http import HttpSettings
from ..tasks import Outcome, Request, Route, TurnRecord
from .callers import Authenticator
from .push import PushNotifier

log = logging.getLogger(__name__)

ORIGIN = "http"
EXTRA_OPEN_CALLS = 2000  # for each user, beyond one for each slot


class HttpTransport:
    def __init__(self, agent: Agent, engine: Engine, settings: HttpSettings) -> None:
        if agent.project.auth_path and not agent.auth:
            raise SetupError('To serve HTTP with "auth" in langgraph.json, set SAM_TRANSPORTS.')
        if settings.token and (settings.issuer or agent.auth):
            log.warning("SAM_HTTP_TOKEN is not accepted, since each caller proves who they are.")
        self.authenticator = Authenticator(agent, settings)
        self.engine, self.settings = engine, settings
        self.notifier = PushNotifier(engine, settings.push_hosts)
        self._open = False
        self._open_calls = Counter[str]()

    @property
    def ready(self) -> bool:
        return self._open and self.engine.ready

    @contextmanager
    def open_call(self, user_id: str) -> Iterator[None]:
        """Counts a stream or a blocking send, which can wait on its task for any length of time."""
        calls, slots = self._open_calls, self.engine.admission.capacity
        if slots and calls[user_id] >= slots + EXTRA_OPEN_CALLS:
            raise Busy("You have too many calls open. Close some, and send the request again.")
        calls[user_id] += 1
        try:
            yield
        finally:
            calls[user_id] -= 1
            if not calls[user_id]:
                del calls[user_id]

    async def start(self) -> None:
        self.engine.add_origin(ORIGIN, lambda request: HttpChannel(self, request))
        if oidc := self.authenticator.oidc:
            oidc.refresh()  # so that a wrong issuer shows in the log before the first request
        self._open = True

    async def stop_taking(self) -> None:
        """Does nothing: during a drain, the service itself refuses sends on new connections."""

    async def close(self) -> None:
        self._open = False
        if oidc := self.authenticator.oidc:
            oidc.close()
        self.engine.subscriptions.close()
        await self.notifier.close()


class HttpChannel(SubscriberChannel):
    """Passes a turn's events to its subscribers, and its outcome to the webhooks too."""

    def __init__(self, transport: HttpTransport, request: Request) -> None:
        super().__init__(request, transport.engine.subscriptions)
        self.streams, self.resumable = request.route["streams"], transport.engine.durable
        self.properties = request.route.get("trace", {})
        depth = request.metadata.get("callDepth")  # HTTP has no header for it
        self.call_depth = max(int(depth), 0) if isinstance(depth, int | float) else 0
        self._notifier = transport.notifier

    async def deliver(self, outcome: Outcome, *, repeated: bool) -> None:
        await super().deliver(outcome, repeated=repeated)
        self._notifier.notify(self._request)  # even if repeated: a retry may have missed the first


def first_request(send: SendMessage, route: Route, user: str, secret: bytes) -> Request:
    """The request that begins a task.

    Its ids are a digest of the message, so that a retry is the same task on any replica. The
    `secret` keeps others from working the ids out from a guess at the message.
    """
    content = send.content
    files = [(file.name, file.uri, len(file.content or b"")) for file in content.files]
    said = [user, send.context_id, send.message_id, content.text, content.data, files]
    digest = hmac.new(secret, json.dumps(said, sort_keys=True).encode(), "sha256")
    for file in content.files:
        digest.update(file.content or b"")
    seed = digest.digest()
    is_delegated = send.metadata.get("sessionBehavior") == "RUN_BASED"
    parent = str(send.metadata.get("parentTaskId") or "") or None
    return Request(
        task_id=str(uuid.UUID(bytes=seed[:16], version=4)),
        context_id=send.context_id or str(uuid.UUID(bytes=seed[16:], version=4)),
        message_id=send.message_id,
        user_id=user,
        content=content,
        origin=ORIGIN,
        metadata=send.metadata,
        route=route,
        delegator=ORIGIN if is_delegated else None,
        parent_task_id=parent if is_delegated else None,
    )


def next_request(send: SendMessage, route: Route, turns: list[TurnRecord]) -> Request | None:
    """The request that answers a task's question. None if the task has had the message before."""
    last = turns[-1]
    require(send.context_id in ("", last.request.context_id), "the task is in another context")
    used = [t.request for t in turns if message_id_of(t.request) == send.message_id]
    if any(each.content == send.content for each in used):
        return None
    if last.state != "input-required":
        raise RpcError(
            UNSUPPORTED_OPERATION,
            f"The task is {last.state}, and takes a message only when it asks for one. "
            "Send the message with the same contextId and no taskId.",
        )
    return answer_to(
        last,
        route | Route(message_id=send.message_id),
        # An id that comes again with other content is a new message, not a retry.
        message_id=f"{send.message_id} ({len(turns)})" if used else send.message_id,
        content=send.content,
        metadata=send.metadata,
    )
