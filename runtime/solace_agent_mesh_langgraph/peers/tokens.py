"""`oauth_token()`: the agent's own login to a peer at a URL."""

import os

from ..auth.oauth import TokenEndpoint, TokenSource
from ..errors import SetupError
from ..settings.group import read_secret
from ..settings.http import is_protected


def oauth_token(name: str) -> TokenSource:
    """A `token` that comes from the OAuth2 client credentials grant, and is renewed in time.

    For the name BILLING it reads BILLING_TOKEN_URL, BILLING_CLIENT_ID, BILLING_CLIENT_SECRET or
    BILLING_CLIENT_ASSERTION_FILE, and perhaps BILLING_SCOPE and BILLING_AUDIENCE. Call it once,
    outside the nodes, so that they share the token.
    """
    prefix = f"{name.removesuffix('_')}_"
    keys = "client_id", "client_assertion_file", "scope", "audience"
    options = {key: os.environ.get(prefix + key.upper(), "").strip() or None for key in keys}
    secret = read_secret(f"{prefix}CLIENT_SECRET", os.environ)
    url = os.environ.get(f"{prefix}TOKEN_URL", "").strip()
    if not is_protected(url):
        raise SetupError(
            f"Set {prefix}TOKEN_URL to the authorization server's token endpoint. "
            "Plain http is only for loopback."
        )
    if not (options["client_id"] and (secret or options["client_assertion_file"])):
        raise SetupError(
            f"Set {prefix}CLIENT_ID, and {prefix}CLIENT_SECRET or {prefix}CLIENT_ASSERTION_FILE."
        )
    return TokenEndpoint(prefix, url, client_secret=secret, **options)
