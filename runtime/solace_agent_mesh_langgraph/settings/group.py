"""Reads a group of settings from the environment, and secrets from variables or from files."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    SecretStr,
    ValidationError,
)
from pydantic.fields import FieldInfo

from ..errors import SetupError

log = logging.getLogger(__name__)


def _words(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


# For use in `Annotated`. Of several, the last is applied first.
lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
split = BeforeValidator(_words)  # at commas and spaces
Names = Annotated[tuple[str, ...], split]


class Group(BaseModel):
    """Settings whose fields name their variables in `validation_alias`, the preferred one first.

    A `SecretStr` field also has a `_FILE` twin. An empty variable counts as unset.
    """

    model_config = ConfigDict(
        frozen=True, validate_by_name=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )

    @classmethod
    def from_env(cls, environ: Mapping[str, str] = os.environ, /, **overrides: Any) -> Self:
        """Raises one `SetupError` that lists every bad variable. `overrides` go by field name."""
        values: dict[str, Any] = {}
        problems: list[str] = []
        for name, field in cls.model_fields.items():
            try:
                values |= {name: overrides[name]} if name in overrides else _read(field, environ)
            except SetupError as error:
                problems += error.problems
        try:
            group = cls.model_validate(values)
        except ValidationError as error:
            problems += [_explain(detail, values) for detail in error.errors()]
        if problems:
            raise SetupError(*problems)
        return group


def variables(field: FieldInfo) -> list[str]:
    alias = field.validation_alias
    return [str(name) for name in (alias.choices if isinstance(alias, AliasChoices) else [alias])]


def is_secret(field: FieldInfo) -> bool:
    return SecretStr in (field.annotation, *get_args(field.annotation))


def _read(field: FieldInfo, environ: Mapping[str, str]) -> dict[str, str | SecretStr]:
    for name in variables(field):
        if is_secret(field):
            if secret := read_secret(name, environ):
                return {name: SecretStr(secret)}
        elif value := environ.get(name, "").strip():
            return {name: value}
    return {}


def _explain(detail: Any, values: dict[str, Any]) -> str:
    reason = str(detail["msg"]).removeprefix("Value error, ")
    if not detail["loc"]:
        return reason
    name = detail["loc"][0]
    value = values.get(name)
    # Hide a value with "@" too, since a URL can carry a password.
    hidden = value is None or isinstance(value, SecretStr) or "@" in str(value)
    return f"{name}: {reason}" if hidden else f"{name}={value!r}: {reason}"


# Secrets, which come from a variable or from the file that its `_FILE` twin names


class FileSecret(str):
    """What a secret's file held at start. It knows the file, so `latest` can follow a rotation."""

    variable: str
    path: str
    last_good: str
    last_problem = ""


def read_secret(name: str, environ: Mapping[str, str]) -> str | None:
    value, path = environ.get(name), environ.get(f"{name}_FILE")
    if not path:
        return value
    if value:
        raise SetupError(f"{name} and {name}_FILE are both set. Keep one.")
    variable = f"{name}_FILE"
    text = _read_file(variable, path)
    if not Path(path).is_file():  # a pipe, which can be read only once
        return text
    secret = FileSecret(text)
    secret.variable, secret.path, secret.last_good = variable, str(Path(path).absolute()), text
    return secret


def latest(secret: str, check: Callable[[str], object] = str) -> str:
    """The secret as it is now. Call it at each use.

    While its file is missing, is empty or fails `check`, the last good value serves.
    """
    if not isinstance(secret, FileSecret):
        return secret
    try:
        if (text := _read_file(secret.variable, secret.path)) != secret.last_good:
            if not text.strip():
                raise ValueError("the file is empty")
            check(text)
            log.info("%s has changed", secret.variable)
        secret.last_good, secret.last_problem = text, ""
    except (SetupError, ValueError) as error:
        if secret.last_problem != (problem := str(error)):
            log.warning("Keeping the last value of %s: %s", secret.variable, problem)
        secret.last_problem = problem
    return secret.last_good


def _read_file(variable: str, path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig").rstrip("\r\n")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"{variable}: cannot read {path!r} as text: {error}") from None
