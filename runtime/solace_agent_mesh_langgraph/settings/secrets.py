"""Secrets, which come from a variable or from the file that its `_FILE` twin names."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from ..errors import SetupError

log = logging.getLogger(__name__)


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
    text = _read(variable, path)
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
        if (text := _read(secret.variable, secret.path)) != secret.last_good:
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


def _read(variable: str, path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig").rstrip("\r\n")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"{variable}: cannot read {path!r} as text: {error}") from None
