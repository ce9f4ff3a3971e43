"""How a session logs in: its properties, its access token, and advice when the login fails."""

import asyncio
import contextlib
import logging
import os
import re
import secrets
import socket
import ssl
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

from ...auth.oauth import TokenEndpoint, TokenFile, TokenSource
from ...errors import SetupError, Unreachable
from ...settings.broker import AUTH, OAUTH, TOKEN_ENDPOINT_OPTIONS
from ...settings.group import latest
from .native import ClientError, without_logins

log = logging.getLogger(__name__)

MAX_RETRY_SECONDS = 15.0  # between two requests for a token
ACCESS_TOKEN = "SESSION_OAUTH2_ACCESS_TOKEN"
_TRUST_STORE = "SESSION_SSL_TRUST_STORE_DIR"
_PASSWORDS = "SESSION_PASSWORD", "SESSION_SSL_CLIENT_PRIVATE_KEY_FILE_PASSWORD"
_CERTIFICATE_FILES = "SESSION_SSL_CLIENT_CERTIFICATE_FILE", "SESSION_SSL_CLIENT_PRIVATE_KEY_FILE"
_TEMP_FOLDERS = (None, "/dev/shm")  # None is the usual one, which a read-only container lacks.

# The Python client's property names without `solace.messaging.`, and the C library's without
# `SESSION_`. Where two map to the same name, the later wins.
_NAMES = {
    "authentication.scheme": "AUTHENTICATION_SCHEME",
    "authentication.scheme.basic.username": "USERNAME",
    "authentication.scheme.basic.password": "PASSWORD",
    "authentication.scheme.client-cert-file": "SSL_CLIENT_CERTIFICATE_FILE",
    "authentication.scheme.client-cert.private-key-file": "SSL_CLIENT_PRIVATE_KEY_FILE",
    "authentication.scheme.client-cert.private-key-password": (
        "SSL_CLIENT_PRIVATE_KEY_FILE_PASSWORD"
    ),
    "authentication.basic.username": "USERNAME",
    "authentication.basic.password": "PASSWORD",
    "authentication.client-cert.username": "USERNAME",
    "authentication.client-cert.file": "SSL_CLIENT_CERTIFICATE_FILE",
    "authentication.client-cert.private-key-file": "SSL_CLIENT_PRIVATE_KEY_FILE",
    "authentication.client-cert.private-key-password": "SSL_CLIENT_PRIVATE_KEY_FILE_PASSWORD",
    "authentication.kerberos.username": "USERNAME",
    "authentication.kerberos.instance-name": "KRB_SERVICE_NAME",
    "authentication.oauth2.access-token": "OAUTH2_ACCESS_TOKEN",
    "authentication.oauth2.issuer-identifier": "OAUTH2_ISSUER_IDENTIFIER",
    "authentication.oauth2.oidc-id-token": "OIDC_ID_TOKEN",
    "client.application-description": "APPLICATION_DESCRIPTION",
    "client.name": "CLIENT_NAME",
    "service.generate-receive-timestamps": "RCV_TIMESTAMP",
    "service.generate-send-timestamps": "SEND_TIMESTAMP",
    "service.generate-sender-id": "SEND_SENDER_ID",
    "service.payload-compression-level": "PAYLOAD_COMPRESSION_LEVEL",
    "service.vpn-name": "VPN_NAME",
    "tls.cert-reject-expired": "SSL_VALIDATE_CERTIFICATE_DATE",
    "tls.cert-validate-servername": "SSL_VALIDATE_CERTIFICATE_HOST",
    "tls.cert-validated": "SSL_VALIDATE_CERTIFICATE",
    "tls.cipher-suites": "SSL_CIPHER_SUITES",
    "tls.excluded-protocols": "SSL_EXCLUDED_PROTOCOLS",
    "tls.maximum-protocol": "MAXIMUM_TLS_PROTOCOL_VERSION",
    "tls.minimum-protocol": "MINIMUM_TLS_PROTOCOL_VERSION",
    "tls.protocol-downgrade-to": "SSL_CONNECTION_DOWNGRADE_TO",
    "tls.trust-store-path": "SSL_TRUST_STORE_DIR",
    "tls.trusted-common-name-list": "SSL_TRUSTED_COMMON_NAME_LIST",
    "transport.compression-level": "COMPRESSION_LEVEL",
    "transport.connection-attempts-timeout": "CONNECT_TIMEOUT_MS",
    "transport.connection-retries": "CONNECT_RETRIES",
    "transport.connection.retries-per-host": "CONNECT_RETRIES_PER_HOST",
    "transport.host": "HOST",
    "transport.keep-alive-interval": "KEEP_ALIVE_INTERVAL_MS",
    "transport.keep-alive-without-response-limit": "KEEP_ALIVE_LIMIT",
    "transport.reconnection-attempts": "RECONNECT_RETRIES",
    "transport.reconnection-attempts-wait-interval": "RECONNECT_RETRY_WAIT_MS",
    "transport.socket.input-buffer-size": "SOCKET_RCV_BUF_SIZE",
    "transport.socket.output-buffer-size": "SOCKET_SEND_BUF_SIZE",
    "transport.socket.tcp-option-no-delay": "TCP_NODELAY",
}
NAMES = {f"solace.messaging.{key}": f"SESSION_{name}" for key, name in _NAMES.items()} | {
    "solclient.session.prop.generate-rcv-timestamps": "SESSION_RCV_TIMESTAMP",
    "solclient.session.prop.generate-send-timestamps": "SESSION_SEND_TIMESTAMP",
}
_KNOWN = [*NAMES, *(OAUTH + n.replace("_", "-") for n in ("token_file", *TOKEN_ENDPOINT_OPTIONS))]

_DEFAULTS = {
    "SESSION_CONNECT_TIMEOUT_MS": "5000",
    # About as long as a broker keeps a temporary queue. Then a new session reports what is wrong.
    "SESSION_RECONNECT_RETRIES": "60",
    "SESSION_RECONNECT_RETRY_WAIT_MS": "1000",
    "SESSION_SEND_TIMESTAMP": "1",
    "SESSION_ACK_EVENT_MODE": "SESSION_ACK_EVENT_MODE_WINDOWED",
    "SESSION_CONNECT_BLOCKING": "0",
    "SESSION_SEND_BLOCKING": "0",
    "SESSION_GUARANTEED_WITH_WEB_TRANSPORT": "1",
    "SESSION_IGNORE_DUP_SUBSCRIPTION_ERROR": "1",
    "SESSION_PUB_WINDOW_SIZE": "255",
    "SESSION_REAPPLY_SUBSCRIPTIONS": "1",
    "SESSION_TOPIC_DISPATCH": "1",
}

_TRUST = "Set SOLACE_BROKER_TRUST_STORE_DIR to the PEM file of the CA that signed its certificate."
_CLIENT_CERTIFICATE = "Check SOLACE_BROKER_AUTH_CERT_FILE, _KEY_FILE and _KEY_PASSWORD."
_NAME = "SOLACE_BROKER_URL must use a name that the certificate lists."
_VPN = "Check SOLACE_BROKER_VPN."
_ADVICE = {
    "MSG_VPN_NOT_ALLOWED": _VPN,
    "MSG_VPN_UNAVAILABLE": _VPN,
    "FAILED_LOADING_TRUSTSTORE": _TRUST,
    "UNTRUSTED_CERTIFICATE": _TRUST,
    "UNTRUSTED_COMMONNAME": _NAME,
    "CERTIFICATE_DATE_INVALID": "Renew the broker's certificate, or check this machine's clock.",
    "FAILED_LOADING_CERTIFICATE_AND_KEY": _CLIENT_CERTIFICATE,
    "PARAM_OUT_OF_RANGE": "Check the SOLACE_BROKER_* settings.",
}
# Waiting does not cure these errors. It cures an unavailable VPN, if the broker is starting.
_REFUSALS = {
    *_ADVICE.keys() - {"MSG_VPN_UNAVAILABLE"},
    *("CLIENT_ACL_DENIED", "CLIENT_USERNAME_IS_SHUTDOWN", "BASIC_AUTHENTICATION_IS_SHUTDOWN"),
}
_CREDENTIALS = {
    "BASIC": "Check SOLACE_BROKER_USERNAME, SOLACE_BROKER_PASSWORD and SOLACE_BROKER_VPN.",
    "CLIENT_CERTIFICATE": _CLIENT_CERTIFICATE,
}


class Login:
    def __init__(self, properties: Mapping[str, Any]) -> None:
        """Raises `SetupError` for an unknown property, which may be meant to tighten TLS."""
        if unknown := [str(key) for key in properties if key not in _KNOWN]:
            raise SetupError(*map(_unknown_property, unknown))
        scheme = str(properties.get("solace.messaging.authentication.scheme", "BASIC"))
        self._scheme = scheme.removeprefix("AUTHENTICATION_SCHEME_")
        self._properties = _DEFAULTS | {
            name: _as_text(value)
            for key, name in NAMES.items()
            if (value := properties.get(key)) is not None
            # A left-over user name would override the one in a certificate or a token.
            and (self._scheme == "BASIC" or ".basic." not in key)
        }
        # A session that replaces a lost one gets its temporary queues only under the same name.
        name = f"sam-langgraph/{socket.gethostname()[:63]}/{secrets.token_hex(6)}"
        self._properties.setdefault("SESSION_CLIENT_NAME", name)
        if self._scheme == "CLIENT_CERTIFICATE":
            # Without a password, OpenSSL would ask at the terminal if the key is encrypted.
            self._properties.setdefault("SESSION_SSL_CLIENT_PRIVATE_KEY_FILE_PASSWORD", "none")
        self.url = without_logins(self._properties.get("SESSION_HOST", ""))
        self._credentials_in_use: list[str | bytes] = []
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def is_outdated(self) -> bool:
        """Whether a secret or the certificate has changed since `session_properties`."""
        return self._credentials() != self._credentials_in_use

    def session_properties(self) -> dict[str, str]:
        self._credentials_in_use = self._credentials()
        properties = {name: latest(value) for name, value in self._properties.items()}
        is_tls = re.search(r"(tcps|wss|https):", self.url, re.IGNORECASE)
        if is_tls and properties.get("SESSION_SSL_VALIDATE_CERTIFICATE") != "0":
            properties[_TRUST_STORE] = self._trust_folder(properties.get(_TRUST_STORE))
        return properties

    def explain(self, error: ClientError) -> SetupError:
        if error.code == "LOGIN_FAILURE":
            advice = _CREDENTIALS.get(self._scheme, "Check the SOLACE_BROKER_AUTH_* settings.")
            return SetupError(
                f"The broker at {self.url} refused the login ({error.text}). {advice}"
            )
        advice = _ADVICE.get(error.code, "Check SOLACE_BROKER_URL, and that the broker is running.")
        if error.code == "UNTRUSTED_CERTIFICATE" and "mismatch" in error.text:
            advice = _NAME
        elif error.code == "COMMUNICATION_ERROR" and self._scheme == "CLIENT_CERTIFICATE":
            advice += f" It may also have hung up on our certificate. {_CLIENT_CERTIFICATE}"
        kind = SetupError if error.code in _REFUSALS else Unreachable
        return kind(f"Cannot connect to the broker at {self.url} ({error}). {advice}")

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()

    def _credentials(self) -> list[str | bytes]:
        found: list[str | bytes] = [latest(self._properties.get(name, "")) for name in _PASSWORDS]
        for name in _CERTIFICATE_FILES:
            with contextlib.suppress(KeyError, OSError):
                found.append(Path(self._properties[name]).read_bytes())
        return found

    def _trust_folder(self, configured: str | None) -> str:
        """The client reads only folders, so a single file gets a folder of its own."""
        path = Path(configured or _system_certificates()).absolute()
        if not os.access(path, os.R_OK):
            raise SetupError(f"Cannot read the trust store {str(path)!r}. {_TRUST}")
        if path.is_dir():
            return str(path)
        self.close()
        for place in _TEMP_FOLDERS:
            with contextlib.suppress(OSError):
                self._folder = tempfile.TemporaryDirectory(prefix="trust-", dir=place)
                Path(self._folder.name, "ca.pem").symlink_to(path)
                return self._folder.name
        # Nothing is writable. The file's own folder will do if it adds no other authority.
        folder = path.resolve().parent
        if not configured or sum(each.is_file() for each in folder.iterdir()) == 1:
            return str(folder)
        raise SetupError(
            f"The trust store {str(path)!r} is one file, which needs a writable /tmp. Mount one, "
            "or set SOLACE_BROKER_TRUST_STORE_DIR to a folder that holds only CA certificates."
        )


def _unknown_property(key: str) -> str:
    guesses = get_close_matches(key, _KNOWN, n=1, cutoff=0.85)
    fix = f"Is it {guesses[0]!r}?" if guesses else "Remove it."
    return f"The broker property {key!r} is no connection property of Solace's client. {fix}"


def _as_text(value: object) -> str:
    if isinstance(value, str):  # a `FileSecret` stays one
        return value
    return str(int(value) if isinstance(value, bool) else value)


def _system_certificates() -> str:
    import certifi

    system = ssl.get_default_verify_paths()
    return system.cafile or system.capath or certifi.where()


def token_source(properties: Mapping[str, Any]) -> TokenSource | None:
    """None if the login has a fixed token, or none."""
    options = {
        name: value if isinstance(value, str) else str(value)  # a `FileSecret` stays one
        for name in ("token_file", *TOKEN_ENDPOINT_OPTIONS)
        if (value := properties.get(OAUTH + name.replace("_", "-")))
    }
    if "token_file" in options:
        return TokenFile(AUTH, options["token_file"])
    return TokenEndpoint(AUTH, **options) if "token_url" in options else None


async def keep_fresh(
    tokens: TokenSource, use: Callable[[str], Awaitable[None]], offline: asyncio.Event
) -> NoReturn:
    """Passes a new token to `use` before the last one expires.

    It also does so repeatedly while `offline`, since a revoked token looks like any other outage.
    """
    last_problem, pause = "", 0.0
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(tokens.renew_at - time.monotonic()):
                await offline.wait()
        try:
            token = await tokens.renew()
        except SetupError as error:
            if last_problem != (last_problem := str(error)):
                log.warning("%s Trying again.", last_problem)
        else:
            last_problem = ""
            await use(token)
        await asyncio.sleep(pause := min(max(pause * 2, 0.5), MAX_RETRY_SECONDS))
        if not last_problem and not offline.is_set():
            pause = 0
