"""The keys of SAM's gateways, as their trust cards announce them, and the tokens that they sign."""

import logging
import time
from dataclasses import dataclass

from .. import jsontext
from . import tokens
from .tokens import Claims, InvalidToken, Keys, UnknownKey

log = logging.getLogger(__name__)

SIGNERS = ("gateway", "platform")  # the kinds of component that may vouch for a user
SKEW_SECONDS = 300  # SAM's own
SLOWEST_ROUND_SECONDS = 125.0  # two of SAM's, which is how long its own agents wait for a card
MAX_CARDS = 1000
MAX_CARD_BYTES = 65_536
_ALGORITHMS = ("ES256",)


@dataclass(frozen=True)
class TrustCard:
    keys: Keys
    expires_at: float
    heard_at: float
    interval: float  # since the card before it; 0 for a first card


class GatewayKeys:
    def __init__(self, allowed: tuple[str, ...]) -> None:
        self._allowed = allowed  # if empty, any gateway is
        self._cards: dict[tuple[str, str], TrustCard] = {}

    def __bool__(self) -> bool:
        return bool(self._cards)

    @property
    def round_seconds(self) -> float:
        """How long it takes to hear from every gateway, going by the slowest so far."""
        slowest = max((card.interval for card in self._cards.values()), default=0)
        return min(slowest or SLOWEST_ROUND_SECONDS, SLOWEST_ROUND_SECONDS)

    def hear(self, kind: str, issuer: str, payload: bytes) -> None:
        """`kind` and `issuer` come from the topic, which the broker's access control protects."""
        if not self._allows(issuer):
            return
        try:
            keys, expires_at = _read_card(kind, issuer, payload)
        except ValueError as error:
            log.warning("Ignored the trust card of %r: %s", issuer, error)
            return
        now, earlier = time.time(), self._cards.get((kind, issuer))
        if not earlier and len(self._cards) >= MAX_CARDS:
            del self._cards[min(self._cards, key=lambda name: self._cards[name].heard_at)]
        if not earlier or earlier.keys.keys() != keys.keys():
            log.info("Trusting the %s %r, with the keys %.200r", kind, issuer, list(keys))
        interval = now - earlier.heard_at if earlier else 0
        self._cards[kind, issuer] = TrustCard(keys, expires_at, now, interval)

    def verify(self, token: str) -> Claims:
        """Leaves `exp` to the caller, who knows for how long the token may have been queued."""
        issuer, key_id = tokens.peek(token, _ALGORITHMS)
        if not (isinstance(issuer, str) and key_id):
            raise InvalidToken("the token names no issuer or no key")
        if not self._allows(issuer):
            raise InvalidToken(f"the issuer {issuer[:100]!r} is not in SAM_TRUSTED_GATEWAYS")
        for kind in SIGNERS:
            card = self._cards.get((kind, issuer))
            if card and key_id in card.keys and time.time() < card.expires_at:
                options = {"verify_exp": False, "verify_aud": False}
                key = card.keys[key_id]
                return tokens.verify(token, key, _ALGORITHMS, options=options, leeway=SKEW_SECONDS)
        raise UnknownKey(f"no trust card of {issuer[:100]!r} has the key {key_id[:100]!r}")

    def _allows(self, issuer: str) -> bool:
        return not self._allowed or issuer in self._allowed


def _read_card(kind: str, issuer: str, payload: bytes) -> tuple[Keys, float]:
    if len(payload) > MAX_CARD_BYTES:
        raise ValueError(f"it is larger than {MAX_CARD_BYTES} bytes")
    card = jsontext.parse(payload)
    if not isinstance(card, dict):
        raise ValueError("it is not an object")
    if (card.get("component_type"), card.get("component_id")) != (kind, issuer):
        raise ValueError("its type or id differs from its topic")
    expires_at = card.get("expires_at")
    if not (isinstance(expires_at, int | float) and 0 < expires_at < 10**20):
        raise ValueError("it has no expires_at")
    # SAM 2 counts milliseconds. What 1.28 counts is not published, so the size decides.
    expires_at = expires_at / 1000 if expires_at > 10**11 else expires_at
    if expires_at <= time.time():
        raise ValueError("it has expired")
    return tokens.read_keys(card.get("jwks"), _ALGORITHMS), expires_at
