"""Verifies signed tokens: the steps that SAM's and OIDC's share, and the keys of SAM's gateways.

PyJWT does the cryptography.
"""

import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jwt

from .. import jsontext

log = logging.getLogger(__name__)

MAX_TOKEN_LENGTH = 65_536
MAX_KEYS = 100

Claims = dict[str, Any]
Keys = dict[str | None, Any]  # public keys by their id


class InvalidToken(Exception):
    """The text says why, and quotes nothing that could be used as a token."""


class UnknownKey(InvalidToken):
    """The token may be good, once its issuer's latest keys are known."""


def read_keys(jwks: Any, algorithms: Sequence[str]) -> Keys:
    """Leaves out the keys of a set that cannot verify a signature with these algorithms."""
    keys: Keys = {}
    listed = jwks.get("keys") if isinstance(jwks, dict) else None
    for written in listed[:MAX_KEYS] if isinstance(listed, list) else ():
        with contextlib.suppress(jwt.PyJWTError, AttributeError, KeyError, TypeError, ValueError):
            key = jwt.PyJWK(written)
            # Skip a key with "d": it is private, so whoever has seen this set can sign with it.
            is_public = "d" not in written and key.public_key_use in (None, "sig")
            if is_public and key.algorithm_name in algorithms:
                keys[key.key_id] = key.key
    return keys


def peek(token: Any, algorithms: Sequence[str]) -> tuple[Any, str | None]:
    """The issuer and the key that a token names. Neither is proved."""
    if not token:
        raise InvalidToken("there is no token")
    if not (isinstance(token, str) and token.isascii() and len(token) <= MAX_TOKEN_LENGTH):
        raise InvalidToken("the token is not a JWT")
    try:
        parts = jwt.decode_complete(token, options={"verify_signature": False})
    except jwt.PyJWTError:
        raise InvalidToken("the token is not a JWT") from None
    if parts["header"].get("alg") not in algorithms:
        raise InvalidToken(f"the token's algorithm is not {' or '.join(algorithms)}")
    return parts["payload"].get("iss"), parts["header"].get("kid")


def verify(token: str, key: Any, algorithms: Sequence[str], **checks: Any) -> Claims:
    """`checks` are arguments of `jwt.decode`."""
    options: Any = {"require": ["exp", "iss", "sub"]} | checks.pop("options", {})
    try:
        claims: Claims = jwt.decode(token, key, list(algorithms), options, **checks)
    except jwt.PyJWTError as error:
        raise InvalidToken(f"the token is not valid: {str(error)[:100]!r}") from None
    except TypeError:
        raise InvalidToken("the token's algorithm does not fit its key") from None
    if not (claims["sub"] and claims["sub"].isprintable()):
        raise InvalidToken("the token's subject is empty or not printable")
    if type(claims["exp"]) not in (int, float):
        raise InvalidToken("the token's exp is not a number")
    return claims


def names_in(claim: Any) -> list[str]:
    """Scopes or roles, written as a list or with spaces between them."""
    if isinstance(claim, str):
        return claim.split()
    return [each for each in claim if isinstance(each, str)] if isinstance(claim, list) else []


# SAM's gateways, which announce their keys in trust cards


SIGNERS = ("gateway", "platform")  # the kinds of component that may vouch for a user
SKEW_SECONDS = 300  # SAM's own
SLOWEST_ROUND_SECONDS = 125.0  # two of SAM's rounds of cards, as its own agents wait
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
    """The latest trust card of each gateway, by which its tokens are verified."""

    def __init__(self, allowed: tuple[str, ...]) -> None:
        self._allowed = allowed  # empty allows every gateway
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
        issuer, key_id = peek(token, _ALGORITHMS)
        if not (isinstance(issuer, str) and key_id):
            raise InvalidToken("the token names no issuer or no key")
        if not self._allows(issuer):
            raise InvalidToken(f"the issuer {issuer[:100]!r} is not in SAM_TRUSTED_GATEWAYS")
        for kind in SIGNERS:
            card = self._cards.get((kind, issuer))
            if card and key_id in card.keys and time.time() < card.expires_at:
                options = {"verify_exp": False, "verify_aud": False}
                key = card.keys[key_id]
                return verify(token, key, _ALGORITHMS, options=options, leeway=SKEW_SECONDS)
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
    return read_keys(card.get("jwks"), _ALGORITHMS), expires_at
