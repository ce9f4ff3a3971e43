"""Starts and stops the HTTP transport, and passes outcomes to subscribers and webhooks."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ..agent.definition import Agent
from ..engine.lifecycle import Engine
from ..engine.subscriptions import SubscriberChannel
from ..errors import Busy, SetupError
from ..settings.http import HttpSettings
from ..tasks import Outcome, Request
from .callers import Authenticator
from .inbound import ORIGIN
from .push import Webhooks

log = logging.getLogger(__name__)

EXTRA_OPEN_CALLS = 2000  # for each user, beyond one for each slot


class HttpTransport:
    def __init__(self, agent: Agent, engine: Engine, settings: HttpSettings) -> None:
        if agent.project.auth_path and not agent.auth:
            raise SetupError('To serve HTTP with "auth" in langgraph.json, set SAM_TRANSPORTS.')
        if settings.token and (settings.issuer or agent.auth):
            log.warning("SAM_HTTP_TOKEN is not accepted, since each caller proves who they are.")
        self.authenticator = Authenticator(agent, settings)
        self.engine, self.settings = engine, settings
        self.webhooks = Webhooks(engine, settings.push_hosts)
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
        """The service refuses sends on new connections while it drains; all else goes on."""

    async def close(self) -> None:
        self._open = False
        if oidc := self.authenticator.oidc:
            oidc.close()
        self.engine.subscriptions.close()
        await self.webhooks.close()


class HttpChannel(SubscriberChannel):
    def __init__(self, transport: HttpTransport, request: Request) -> None:
        super().__init__(request, transport.engine.subscriptions)
        self.streams, self.resumable = request.route["streams"], transport.engine.durable
        self.properties = request.route.get("trace", {})
        depth = request.metadata.get("callDepth")  # HTTP has no header for it
        self.call_depth = max(int(depth), 0) if isinstance(depth, int | float) else 0
        self._webhooks = transport.webhooks

    async def deliver(self, outcome: Outcome, *, repeated: bool) -> None:
        await super().deliver(outcome, repeated=repeated)
        self._webhooks.notify(self._request)  # even if repeated: a retry may have missed the first
