"""Where the broker is, and how to log in to it."""

import base64
import json
import logging
import os
import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)

from .group import Group
from .http import is_protected

log = logging.getLogger(__name__)

# The prefix of our own properties, which say where tokens come from. Solace's client has none.
OAUTH = "sam-langgraph.oauth2."
TOKEN_ENDPOINT_OPTIONS = (
    "token_url client_id client_secret client_assertion_file assertion_file scope audience".split()
)
AUTH = "SOLACE_BROKER_AUTH_"
_RENEWABLE = f"For a token that is renewed, set {AUTH}TOKEN_FILE or _TOKEN_URL instead."
_TLS = ("tcps://", "wss://")
_SCHEMES = {
    "basic": "BASIC",
    "client-certificate": "CLIENT_CERTIFICATE",
    "oauth2": "OAUTH2",
    "kerberos": "GSS_KRB",
}


def _readable(path: str) -> str:
    path = os.path.expanduser(path)  # noqa: PTH111 (Path raises on an unknown user)
    if not os.access(path, os.R_OK):
        raise ValueError("there is no such path, or this user may not read it")
    return path


Readable = Annotated[str, AfterValidator(_readable)]
Scheme = Annotated[
    Literal["basic", "client-certificate", "oauth2", "kerberos"],
    BeforeValidator(lambda value: str(value).lower().replace("_", "-")),
]


class BrokerSettings(Group):
    url: str = Field("tcp://localhost:55555", validation_alias="SOLACE_BROKER_URL")
    vpn: str = Field("default", max_length=32, validation_alias="SOLACE_BROKER_VPN")
    username: str | None = Field(None, validation_alias="SOLACE_BROKER_USERNAME")
    password: SecretStr = Field(SecretStr("default"), validation_alias="SOLACE_BROKER_PASSWORD")
    trust_store: Readable | None = Field(
        None,
        validation_alias=AliasChoices(
            "SOLACE_BROKER_TRUST_STORE_DIR", "TRUST_STORE", "SOLACE_TLS_TRUST_STORE_DIR"
        ),
    )
    validate_certs: bool = Field(True, validation_alias="SOLACE_BROKER_VALIDATE_CERTS")
    dev_mode: bool = Field(False, validation_alias="SOLACE_DEV_MODE")

    auth_scheme: Scheme | None = Field(None, validation_alias=AUTH + "SCHEME")
    cert_file: Readable | None = Field(None, validation_alias=AUTH + "CERT_FILE")
    key_file: Readable | None = Field(None, validation_alias=AUTH + "KEY_FILE")
    key_password: SecretStr | None = Field(None, validation_alias=AUTH + "KEY_PASSWORD")
    token: SecretStr | None = Field(None, validation_alias=AUTH + "TOKEN")
    # Every secret can come from a `_FILE`. This path is kept, to read the file when it rotates.
    token_file: str | None = Field(None, validation_alias=AUTH + "TOKEN_FILE")
    token_url: str | None = Field(None, validation_alias=AUTH + "TOKEN_URL")
    client_id: str | None = Field(None, validation_alias=AUTH + "CLIENT_ID")
    client_secret: SecretStr | None = Field(None, validation_alias=AUTH + "CLIENT_SECRET")
    client_assertion_file: Readable | None = Field(
        None, validation_alias=AUTH + "CLIENT_ASSERTION_FILE"
    )
    assertion_file: Readable | None = Field(None, validation_alias=AUTH + "ASSERTION_FILE")
    scope: str | None = Field(None, validation_alias=AUTH + "SCOPE")
    audience: str | None = Field(None, validation_alias=AUTH + "AUDIENCE")
    issuer: str | None = Field(None, validation_alias=AUTH + "ISSUER")
    kerberos_service: str | None = Field(None, validation_alias=AUTH + "KERBEROS_SERVICE")

    @property
    def scheme(self) -> str:
        """As named, or else as the other settings imply."""
        return self.auth_scheme or next(iter(self._implied_schemes()), "basic")

    def properties(self) -> dict[str, Any]:
        """The property dict, with the keys that Solace's Python client takes."""
        logins: dict[str, dict[str, Any]] = {
            "basic": {
                "scheme.basic.username": self.username or "default",
                "scheme.basic.password": self.password,
            },
            "client-certificate": {
                "client-cert.username": self.username,
                "client-cert.file": self.cert_file,
                "client-cert.private-key-file": self.key_file or self.cert_file,
                "client-cert.private-key-password": self.key_password,
            },
            "oauth2": {
                "oauth2.access-token": self.token,
                "oauth2.issuer-identifier": self.issuer,
            },
            "kerberos": {
                "kerberos.username": self.username,
                "kerberos.instance-name": self.kerberos_service,
            },
        }
        login = logins[self.scheme]
        found: dict[str, Any] = {
            "solace.messaging.transport.host": self.url,
            "solace.messaging.service.vpn-name": self.vpn,
            "solace.messaging.tls.trust-store-path": self.trust_store,
            "solace.messaging.tls.cert-validated": None if self.validate_certs else "0",
        }
        found |= {f"solace.messaging.authentication.{key}": value for key, value in login.items()}
        if self.scheme != "basic":
            scheme = f"AUTHENTICATION_SCHEME_{_SCHEMES[self.scheme]}"
            found["solace.messaging.authentication.scheme"] = scheme
        if self.scheme == "oauth2":
            names = ("token_file", *TOKEN_ENDPOINT_OPTIONS)
            found |= {OAUTH + name.replace("_", "-"): getattr(self, name) for name in names}
        return {
            key: value.get_secret_value() if isinstance(value, SecretStr) else value
            for key, value in found.items()
            if value is not None
        }

    def warnings(self) -> list[str]:
        found = []
        if not self.validate_certs:
            found.append(
                "SOLACE_BROKER_VALIDATE_CERTS is false: anyone on the network can pose as the "
                "broker. Set SOLACE_BROKER_TRUST_STORE_DIR instead."
            )
        if expiry := self._fixed_token_expiry():
            found.append(
                f"{AUTH}TOKEN expires at {expiry:%F %T} UTC. After that the broker may drop this "
                f"agent, and will not let it back in. {_RENEWABLE}"
            )
        if self.dev_mode:
            found.append(
                "SOLACE_DEV_MODE is true: a SAM with this setting uses a broker inside its own "
                "process, and will not see this agent. Set it to false for SAM."
            )
        return found

    def _fixed_token_expiry(self) -> datetime | None:
        """The `exp` of a token that is never renewed, if it is a JWT. The broker verifies it."""
        if self.scheme != "oauth2" or not self.token or self.token_file:
            return None
        try:
            _, claims, _ = self.token.get_secret_value().split(".")
            seconds = json.loads(base64.urlsafe_b64decode(claims + "=="))["exp"]
            return datetime.fromtimestamp(seconds, UTC)
        except (ValueError, LookupError, TypeError, OverflowError, OSError):
            return None

    def _implied_schemes(self) -> list[str]:
        assertion = self.assertion_file or self.client_assertion_file
        signs = {
            "client-certificate": self.cert_file or self.key_file,
            "oauth2": self.token or self.token_url or self.client_id or assertion,
            "kerberos": self.kerberos_service,
        }
        return [scheme for scheme, sign in signs.items() if sign]

    @field_validator("url")
    @classmethod
    def _are_broker_urls(cls, urls: str) -> str:
        found = []
        for url in filter(None, map(str.strip, urls.split(","))):
            # The client also takes a bare host, and a proxy after a percent sign.
            address = r"(\[[\da-f:.]+\]|[\w.-]+)(?::(\d{1,5}))?"
            match = re.fullmatch(rf"(?i)((?:tcps?|wss?)://)?{address}(/[^\s%]*)?(%\S+)?", url)
            if not match or not 0 < int(match[3] or 1) < 65536:
                raise ValueError(
                    "give tcp://, tcps://, ws:// or wss:// and host:port, with no user name; "
                    "separate several with commas"
                )
            scheme = (match[1] or "").lower()
            found.append(scheme + url[len(scheme) :].removesuffix("/"))
        if not found:
            raise ValueError("give a URL such as tcp://localhost:55555")
        if len({url.startswith(("ws://", "wss://")) for url in found}) > 1:
            raise ValueError("a list cannot mix ws:// or wss:// with tcp:// or tcps://")
        return ",".join(found)

    @field_validator("token_url")
    @classmethod
    def _is_private(cls, url: str) -> str:
        if not is_protected(url) or urlsplit(url).port == 0:
            raise ValueError("give an https:// URL, since secrets are sent to it")
        return url

    @model_validator(mode="after")
    def _login_is_complete(self) -> Self:
        scheme, problems = self.scheme, []
        if not self.auth_scheme and len(implied := self._implied_schemes()) > 1:
            problems.append(f"Settings for {' and '.join(implied)} are mixed. Set {AUTH}SCHEME.")
        is_tls = all(url.startswith(_TLS) for url in self.url.split(","))
        if scheme in ("client-certificate", "oauth2") and not is_tls:
            problems.append(f"A login by {scheme} needs tcps:// or wss:// in SOLACE_BROKER_URL.")
        if scheme == "client-certificate" and not self.cert_file:
            problems.append(f"A login by client-certificate needs {AUTH}CERT_FILE.")
        if scheme == "oauth2":
            if bool(self.token or self.token_file) == bool(self.token_url):
                problems.append(f"Set exactly one of {AUTH}TOKEN, _TOKEN_FILE and _TOKEN_URL.")
            has_secret = self.client_id and self.client_secret
            if self.token_url and not (
                has_secret or self.client_assertion_file or self.assertion_file
            ):
                problems.append(
                    f"{AUTH}TOKEN_URL needs {AUTH}CLIENT_ID and _CLIENT_SECRET, "
                    "or _CLIENT_ASSERTION_FILE, or _ASSERTION_FILE."
                )
            if self.client_secret and self.client_assertion_file:
                problems.append(f"Set one of {AUTH}CLIENT_SECRET and _CLIENT_ASSERTION_FILE.")
            if (expiry := self._fixed_token_expiry()) and expiry <= datetime.now(UTC):
                problems.append(f"{AUTH}TOKEN expired at {expiry:%F %T} UTC. {_RENEWABLE}")
        if problems:
            raise ValueError("\n".join(problems))
        return self


def broker_properties_from_env() -> dict[str, Any]:
    """The Solace client's property dict, from the `SOLACE_BROKER_*` variables.

    Raises `SetupError` with every problem that it finds in them.
    """
    settings = BrokerSettings.from_env()
    for warning in settings.warnings():
        log.warning(warning)
    return settings.properties()
