"""The forms of users' ids that keep callers over HTTP out of the reach of the mesh.

Unless SAM signs its messages, a sender on the mesh can name any user.
"""

import hmac
import re

AUTH_PREFIX = "auth:"  # before the id that a project's `authenticate` gives
MESH_PREFIX = "mesh:"  # before an id from the mesh that could be taken for an HTTP user's
SHARED_USER = "sam-langgraph-http"  # all HTTP callers who do not sign in


def is_signed_in(user_id: str) -> bool:
    return bool(re.match(rf"{AUTH_PREFIX}|oidc:[0-9a-f]{{8}}:", user_id))


def is_http_user(user_id: str) -> bool:
    return user_id == SHARED_USER or is_signed_in(user_id)


def from_mesh(named: str) -> str:
    """The user whom a message on the mesh names. That is never a caller over HTTP."""
    return MESH_PREFIX + named if is_http_user(named) else named


def on_mesh(user_id: str, secret: bytes) -> str:
    """The name in which the agent calls peers for this user.

    Peers keep history, memories and files under it, so an HTTP user's must be impossible to guess.
    """
    if not is_http_user(user_id):
        return user_id
    digest = hmac.digest(secret, ascii(("on the mesh", user_id)).encode(), "sha256")
    return f"via:{digest[:16].hex()}:{user_id}"
