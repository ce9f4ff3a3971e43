"""Settings of the HTTP listener, and of A2A over it."""

import re
from ipaddress import ip_address
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from ..errors import SetupError
from ..user_ids import SHARED_USER, is_signed_in
from .group import Group, Names, latest

NEEDS_TOKEN = (
    "Set SAM_HTTP_TOKEN or SAM_HTTP_OIDC_ISSUER, or SAM_HTTP_ALLOW_ANONYMOUS=true if anyone who "
    "can reach the port may use the agent."
)
_DISCOVERY_PATH = "/.well-known/openid-configuration"
# The hosts of issuers at which any account, or any client of a tenant or cluster, can ask for a
# token with the audience of its choice. The chart's checks have the same pattern.
OPEN_ISSUERS = (
    r"^(accounts\.google\.com|container\.googleapis\.com"
    r"|login\.microsoftonline\.(com|us)|login\.partner\.microsoftonline\.cn|sts\.windows\.net"
    r"|.+\.ciamlogin\.com|.+\.oic\.prod-aks\.azure\.com|oidc\.eks\..+\.amazonaws\.com"
    r"|kubernetes\.default\.svc.*|token\.actions\.githubusercontent\.com|gitlab\.com"
    r"|app\.terraform\.io|agent\.buildkite\.com|oidc\.circleci\.com)$"
)


class HttpSettings(Group):
    host: str | None = Field(None, validation_alias="SAM_HTTP_HOST")
    port: int | None = Field(None, ge=0, le=65535, validation_alias="SAM_HTTP_PORT")
    token: SecretStr | None = Field(None, validation_alias="SAM_HTTP_TOKEN")
    issuer: str | None = Field(None, validation_alias="SAM_HTTP_OIDC_ISSUER")
    audiences: Names = Field((), validation_alias="SAM_HTTP_OIDC_AUDIENCE")
    allowed: tuple[str, ...] = Field((), validation_alias="SAM_HTTP_OIDC_ALLOW")
    allow_anonymous: bool = Field(False, validation_alias="SAM_HTTP_ALLOW_ANONYMOUS")
    public_url: str | None = Field(None, validation_alias="SAM_PUBLIC_URL")
    user: str = Field(SHARED_USER, validation_alias="SAM_HTTP_USER")
    push_hosts: tuple[str, ...] = Field((), validation_alias="SAM_PUSH_ALLOW_LIST")

    @property
    def asked_for(self) -> bool:
        return self.host is not None or self.port is not None

    @property
    def address(self) -> tuple[str, int]:
        return self.host or "127.0.0.1", 10000 if self.port is None else self.port

    @property
    def loopback_only(self) -> bool:
        """Whether only callers on this machine may use the agent."""
        return not (self.token or self.issuer or self.allow_anonymous)

    @property
    def admits_strangers(self) -> bool:
        """Whether the issuer gives our audience to whoever asks, and no list narrows that."""
        host = urlsplit(self.issuer or "").hostname or ""
        return not self.allowed and bool(re.match(OPEN_ISSUERS, host))

    @property
    def tokens(self) -> list[str]:
        """The tokens that are accepted now. Two can overlap while callers change to a new token."""
        return latest(self.token.get_secret_value(), _check_tokens).split() if self.token else []

    def check_exposure(self) -> None:
        if self.loopback_only and not is_loopback(host := self.address[0]):
            raise SetupError(f"A2A over HTTP on {host} would be open to anyone. {NEEDS_TOKEN}")

    @field_validator("token")
    @classmethod
    def _fits_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        if token is not None:
            _check_tokens(token.get_secret_value())
        return token

    @field_validator("user")
    @classmethod
    def _is_nobody_who_signs_in(cls, user: str) -> str:
        if is_signed_in(user):
            raise ValueError("that is the id of a user who signs in. Choose another.")
        return user

    @field_validator("issuer")
    @classmethod
    def _is_an_issuer(cls, url: str | None) -> str | None:
        if url is not None and (not is_protected(url) or set(url) & set("?#@ ")):
            raise ValueError(
                "give the tokens' `iss`, such as https://login.example.com/realms/acme. "
                "Plain http is only for loopback."
            )
        return url and url.removesuffix(_DISCOVERY_PATH)

    @model_validator(mode="after")
    def _has_issuer_and_audience(self) -> Self:
        if bool(self.issuer) != bool(self.audiences):
            raise ValueError(
                "SAM_HTTP_OIDC_ISSUER and SAM_HTTP_OIDC_AUDIENCE go together. The audience is the "
                "`aud` of the tokens that the issuer makes for this agent."
            )
        if self.allowed and not self.issuer:
            raise ValueError("SAM_HTTP_OIDC_ALLOW needs SAM_HTTP_OIDC_ISSUER.")
        return self

    @field_validator("allowed", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        """Never splits at spaces, or the role "Billing Admin" would admit the role "Admin"."""
        if not isinstance(value, str):
            return value
        if not (entries := [entry.strip() for entry in value.split(",") if entry.strip()]):
            raise ValueError("give a list such as @example.com,role:billing")
        return entries

    @field_validator("public_url")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        if url is not None:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
                raise ValueError("give the URL that callers use, such as https://agent.example.com")
        return url

    @field_validator("push_hosts", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if set(value) & set("/\"'@"):
            raise ValueError("give hosts with commas between them, such as a.example,*.b.example")
        return value.lower().replace(",", " ").split()


def _check_tokens(text: str) -> None:
    words = text.split()
    is_one_a_line = words == [line.strip() for line in text.splitlines() if line.strip()]
    if not (words and is_one_a_line and all(w.isascii() and w.isprintable() for w in words)):
        raise ValueError("give one word of ASCII, such as the output of: openssl rand -hex 32")


def discovery_url(issuer: str) -> str:
    return issuer.rstrip("/") + _DISCOVERY_PATH


def is_protected(url: str) -> bool:
    """Whether nobody on the network can read or change what goes to this URL."""
    parts = urlsplit(url)
    if not parts.hostname:
        return False
    return parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname))


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
