"""Who may log in, and what the broker tells them about itself."""

import base64
import hashlib
import hmac

from .codes import Capability, Header, Login, Scheme
from .options import Options
from .wire import Params, login_param

ROUTER_NAME = b"local"


def is_admitted(options: Options, header: Params, scheme: int, *, has_certificate: bool) -> bool:
    wants_password = options.user is not None or options.password is not None
    if not (wants_password or options.tokens or options.tls_client_ca):
        return True
    if scheme == Scheme.CLIENT_CERTIFICATE:
        return has_certificate  # the TLS handshake has verified it
    if scheme == Scheme.OAUTH2:
        token = header.text(Header.ACCESS_TOKEN) or header.text(Header.ID_TOKEN)
        return any(hmac.compare_digest(token, each.encode()) for each in options.tokens)
    return (
        scheme == Scheme.BASIC
        and wants_password
        and _matches(header.text(Header.USER), options.user)
        and _matches(header.text(Header.PASSWORD), options.password)
    )


def _matches(sent: bytes, wanted: str | None) -> bool:
    return wanted is None or hmac.compare_digest(sent, base64.b64encode(wanted.encode()))


def welcome(options: Options, client_name: bytes, vpn: bytes) -> bytes:
    """The parameters of the reply to a good login."""
    inbox = hashlib.sha256(client_name).hexdigest()[:16].encode()
    texts = {
        Login.VERSION: b"10.11.0.0",
        Login.DATE: b"Jan  1 2025 00:00:00",
        Login.PLATFORM: b"sam-langgraph development broker",
        Login.CLIENT_NAME: client_name,
        Login.VPN: vpn,
        Login.INBOX: b"#P2P/v:%s/%s" % (ROUTER_NAME, inbox),
        Login.VIRTUAL_ROUTER: b"v:" + ROUTER_NAME,
        Login.ROUTER_NAME: ROUTER_NAME,
    }
    # Both capability lists are `u8 bit count | bits | valued items`.
    # The client process crashes if a count is left out, even a zero one.
    bits = bytes((max(Capability) + 1,)) + sum(1 << 31 - bit for bit in Capability).to_bytes(4)
    size = options.max_message_size.to_bytes(4)
    guaranteed_and_direct_size = login_param(2, size) + login_param(3, size)
    flow_control_versions = login_param(4, bytes((3, 3)))
    return (
        b"".join(login_param(kind, text + b"\0") for kind, text in texts.items())
        + login_param(Login.CAPABILITIES, bits + guaranteed_and_direct_size)
        + login_param(Login.MORE_CAPABILITIES, b"\0" + flow_control_versions)
    )
