"""Makes one `.env` mean the same through python-dotenv and through `docker run --env-file`.

Docker hands over whatever follows the `=`, quotes and comment included. The image's entrypoint and
health check import this module, so it stays light.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import overload

from ..errors import SetupError

Source = Path | Mapping[str, str] | None  # an env file, or the variables themselves

# The user's opt-out. Normalising turns it off too, so no later call or child process does it again.
_SWITCH = "SAM_NORMALIZE_ENV"

_QUOTED = re.compile(r"""(["'])((?:\\.|(?!\1)[^\\])*+)\1\s*(?:#.*)?""")
# Narrower than python-dotenv's: "the #1 agent" may come from a Secret, where it is no comment.
_COMMENT = re.compile(r"\s#(?=\s|$)|(?:\s\s|\t)#")
_ESCAPED = {"'": re.compile(r"\\([\\'])"), '"': re.compile(r"""\\([\\'"abfnrtv])""")}
_CONTROLS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
_NAME = re.compile(r"\ufeff?\s*(?:export\s+)?(\w+)\s*")


@overload
def env_str(name: str, default: str) -> str: ...
@overload
def env_str(name: str, default: None = None) -> str | None: ...
def env_str(name: str, default: str | None = None) -> str | None:
    """A variable's value without the quotes of an env file, or `default` if unset or empty."""
    value = os.environ.get(name, "")
    return (_clean(value) if _is_raw() else value) or default


def prepare_environment(directory: Path | None, preferred: Source = None) -> None:
    """Makes `os.environ` what `read_environment` gives."""
    environ = read_environment(directory, preferred)
    for name in os.environ.keys() - environ.keys():
        del os.environ[name]
    try:
        os.environ.update(environ.items() - os.environ.items())
    except UnicodeEncodeError:
        raise SetupError(".env holds letters that this locale lacks. Set PYTHONUTF8=1.") from None
    except ValueError:
        raise SetupError(".env is not UTF-8 text. Save it as UTF-8.") from None


def read_environment(directory: Path | None, preferred: Source = None) -> dict[str, str]:
    """The process's variables, normalised, filled in from `preferred`, then `directory/.env`."""
    environ = _normalized() if _is_raw() else dict(os.environ)
    for source in (preferred, directory and directory / ".env"):
        given = {name: value for name, value in environ.items() if value}
        if isinstance(source, Mapping):
            environ |= {**source, **given}
        elif source and source.exists():
            environ |= _read_file(source, given)
    return environ


def _is_raw() -> bool:
    choice = _clean(os.environ.get(_SWITCH, "")).strip().lower()
    if choice in ("", "true", "1", "yes", "on"):
        return True
    if choice in ("false", "0", "no", "off"):
        return False
    raise SetupError(f"{_SWITCH}={choice!r}: give true or false")


def _normalized() -> dict[str, str]:
    environ = dict(os.environ)
    for raw_name, raw in os.environ.items():
        # Podman leaves a byte order mark, `export` and spaces in the name.
        match = _NAME.fullmatch(raw_name)
        if match and match[1] != raw_name:
            del environ[raw_name]
            environ[match[1]] = environ.get(match[1]) or raw
    return {name: _clean(raw) for name, raw in environ.items()} | {_SWITCH: "false"}


def _clean(raw: str) -> str:
    if "\n" in raw:  # not from an env file, which has one line to a value
        return raw
    if quoted := _QUOTED.fullmatch(raw.strip()):
        quote, text = quoted.groups()
        return _ESCAPED[quote].sub(lambda escape: _CONTROLS.get(escape[1], escape[1]), text)
    is_json = raw.lstrip().startswith(("{", "[", '"'))
    comment = _COMMENT.search(raw, raw.rfind('"') + 1 if is_json else 0)
    return (raw[: comment.start()] if comment else raw).strip()


def _read_file(path: Path, given: dict[str, str]) -> dict[str, str]:
    """What the file adds to the `given` variables, which also come first in its `${NAME}`s."""
    from dotenv import dotenv_values
    from dotenv.variables import parse_variables

    try:
        written = dotenv_values(path, interpolate=False, encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    except ValueError:
        raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    added: dict[str, str] = {}
    for name, value in written.items():
        if value is not None and name not in given:
            added[name] = "".join(atom.resolve(added | given) for atom in parse_variables(value))
    return added
