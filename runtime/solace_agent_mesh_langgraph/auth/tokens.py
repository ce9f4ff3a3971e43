"""What SAM's tokens and an OIDC provider's have in common. PyJWT does the cryptography."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jwt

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
            # With "d" it is a private key, which whoever has seen this set can sign with.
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
