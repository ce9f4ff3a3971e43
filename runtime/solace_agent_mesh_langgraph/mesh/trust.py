"""Proves who sent a message, by SAM's signed token. Loaded only with TRUST_MANAGER_ENABLED."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from ..auth import scopes
from ..auth.tokens import (
    SIGNERS,
    SKEW_SECONDS,
    SLOWEST_ROUND_SECONDS,
    Claims,
    GatewayKeys,
    InvalidToken,
    UnknownKey,
    names_in,
)
from ..protocol.jsonrpc import RpcCall
from ..tasks import Identity
from ..user_ids import is_http_user
from .common import MeshContext
from .inbound import KeyAwaited, Untrusted, whole_number
from .solace import Message

log = logging.getLogger(__name__)

MAX_QUEUE_SECONDS = 86_400  # by which a queued request can outlive its token
QUIET_SECONDS = 5  # with no message for so long, and room for one, the queue is empty
CARD_DELAY_SECONDS = 1.0  # a card can come this much later than its round
MAX_AWAITED_KEYS = 1000


class Verifier:
    def __init__(self, mesh: MeshContext, dispatch: Callable[[Message], None]) -> None:
        self._mesh, self._dispatch = mesh, dispatch
        self._keys = GatewayKeys(mesh.auth.trusted_gateways)
        self._required = mesh.agent.required_scopes
        self._awaited: dict[str, float] = {}  # since when each key is awaited, by its error
        # For each message that waits for a key: since when, and `_queued_after` when it came.
        self._held: dict[Message, tuple[float, float]] = {}
        self._quiet_since = time.time()
        # Whatever the queue delivers for the first time came to it after this moment.
        self._queued_after = 0.0

    async def start(self, is_consuming: Callable[[], bool]) -> None:
        topics = [f"{self._mesh.topics.base}/trust/{kind}/*" for kind in SIGNERS]
        await self._mesh.connection.subscribe(topics, self._on_card)
        self._mesh.background.start(self._watch(is_consuming))

    def admit(self, call: RpcCall, message: Message) -> Identity:
        """For a message from the queue. Raises `Untrusted` or `KeyAwaited`."""
        self._quiet_since = now = time.time()
        admission = self._mesh.engine.admission
        if message in self._held:
            # Free its bytes on the next tick. Freeing them now would let newer messages pass it.
            asyncio.get_running_loop().call_soon(admission.hold, -len(message.payload))
        self._queued_after = max(self._queued_after, message.queued_after)
        since, queued_after = self._held.pop(message, (0, self._queued_after))
        try:
            claims = self._claims(call, message, 0 if message.redelivered else queued_after)
        except UnknownKey as error:
            if not self._may_wait(since := since or self._awaited_since(error)):
                raise Untrusted(str(error)) from None
            self._held[message] = since, queued_after
            admission.hold(len(message.payload))
            raise KeyAwaited from None
        except InvalidToken as error:
            raise Untrusted(str(error)) from None
        if type(claims.get("iat")) in (int, float):
            # A queue keeps its order, and this message came to it after its token was signed.
            self._queued_after = max(self._queued_after, min(claims["iat"], now))
        return self._identity(claims, message)

    def identify(self, call: RpcCall, message: Message) -> Identity | None:
        """For a direct copy or a cancel, which neither waits nor gets a refusal."""
        queued_after = max(self._queued_after, message.queued_after)
        try:
            return self._identity(self._claims(call, message, queued_after), message)
        except (InvalidToken, Untrusted):
            return None

    def check_cancel(self, message: Message) -> None:
        """SAM's own cancels have no token, and ours have the task's, which may have expired."""
        if message.properties.get("authToken"):
            try:
                self._signed_by_sender(message)
            except UnknownKey:
                pass  # it is no worse than a cancel with no token
            except InvalidToken as error:
                raise Untrusted(str(error)) from None

    def _claims(self, call: RpcCall, message: Message, queued_after: float) -> Claims:
        claims, properties = self._signed_by_sender(message), message.properties
        # A token has to be valid when its request reaches the queue. The sender's word on when
        # that was counts only as far as we cannot rule it out.
        now = time.time()
        stamped = min(whole_number(properties.get("timestamp")) or 0, now * 1000) / 1000
        if claims["exp"] <= max(stamped, queued_after, now - MAX_QUEUE_SECONDS) - SKEW_SECONDS:
            raise InvalidToken("the token has expired")
        task_id = claims.get("task_id")
        if not (isinstance(task_id, str) and task_id):
            raise InvalidToken("the token is for no task, like that of a login to the Web UI")
        named = call.id, (None if call.method.startswith("message/") else call.params.get("id"))
        # A sub-task carries the token of the task at its root.
        if not properties.get("delegating_agent_name") and task_id not in map(_text, named):
            raise InvalidToken("the token is for another task")
        return claims

    def _signed_by_sender(self, message: Message) -> Claims:
        """From here on, the message's `userId` is the one that its token proves."""
        claims = self._keys.verify(message.properties.get("authToken", ""))
        if str(message.properties.get("userId") or claims["sub"]) != claims["sub"]:
            raise InvalidToken("the token's subject is not the message's userId")
        if is_http_user(claims["sub"]):  # a name can be the user's own choice
            raise InvalidToken("the token's subject has the form of an HTTP caller's id")
        message.properties["userId"] = claims["sub"]
        return claims

    def _identity(self, claims: Claims, message: Message) -> Identity:
        signed = names_in(claims.get("scopes"))
        held = scopes.narrowed(signed, message.properties.get("a2aUserConfig"))
        if lacking := scopes.missing(held, self._required):
            raise Untrusted(f"the user lacks the scopes {lacking}", lacks_scopes=True)
        user, name, email = (str(claims.get(key) or "") for key in ("sub", "name", "email"))
        return Identity(user, user, held, names_in(claims.get("roles")), name, email)

    def _awaited_since(self, key: UnknownKey) -> float:
        """Messages with one key share a wait, or a retired key's backlog would hold up others."""
        if len(self._awaited) >= MAX_AWAITED_KEYS:
            self._awaited.clear()
        return self._awaited.setdefault(str(key), time.time())

    def _may_wait(self, since: float) -> bool:
        if self._mesh.engine.draining and not self._mesh.queue_is_durable:  # the queue ends soon
            return False
        return time.time() < since + self._keys.round_seconds + CARD_DELAY_SECONDS

    def _on_card(self, message: Message) -> None:
        *_, kind, issuer = message.topic.split("/")
        self._keys.hear(kind, issuer, message.payload)
        self._try_held()

    def _try_held(self) -> None:
        # A drain leaves the messages of a durable queue to other replicas.
        if not (self._mesh.engine.draining and self._mesh.queue_is_durable):
            for message in list(self._held):
                self._dispatch(message)

    async def _watch(self, is_consuming: Callable[[], bool]) -> None:
        """Ends the wait of held messages, and notes when the queue is empty."""
        mesh, warn_at = self._mesh, time.time() + SLOWEST_ROUND_SECONDS
        while not mesh.closing.is_set():
            began = time.time()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(mesh.closing.wait(), CARD_DELAY_SECONDS)
            if not mesh.connection.connected:  # cards are being missed
                self._awaited.clear()
            if self._held or mesh.engine.admission.is_full() or not is_consuming():
                self._quiet_since = time.time()
            elif began - self._quiet_since > QUIET_SECONDS:
                self._queued_after = max(self._queued_after, began - QUIET_SECONDS)
            if self._held and not self._may_wait(min(since for since, _ in self._held.values())):
                self._try_held()
            if began < warn_at <= time.time() and not self._keys:
                log.warning(
                    "No trust card has come, so every request is refused. Check that SAM's "
                    "gateways have TRUST_MANAGER_ENABLED, and SAM_TRUSTED_GATEWAYS if it is set."
                )


def _text(name: object) -> str | None:
    return None if name is None else str(name)
