"""Hides credentials in what is shown of a graph's steps. It goes by names and well-known shapes."""

import re
from functools import lru_cache
from itertools import pairwise
from typing import Any

from .. import jsontext

MASK = "<REDACTED>"
MIN_LENGTH = 8  # of a text that is taken for a credential by its place alone

_SECRET_WORDS = frozenset(
    """passwords pwd passphrase secrets auth authorization cookie cookies signature sig credential
    credentials accesskey privatekey secretkey connectionstring jwt bearer dsn""".split()
)
_SECRET_ENDINGS = ("password", "passwd", "secret", "token", "apikey")  # as in PGPASSWORD
_SECRET_PAIRS = frozenset(
    [(kind, "key") for kind in "api private access account signing encryption master".split()]
    + [("subscription", "key"), ("api", "keys"), ("connection", "string"), ("code", "verifier")]
)
# A name that ends so describes a credential and does not hold one.
_DESCRIBING = frozenset(
    """url uri type name id scope scopes count limit length usage method mode scheme provider
    endpoint path file expiry expires required enabled status tokens""".split()
)
_SIGN_IN_LINKS = (["auth", "uri"], ["auth", "response", "uri"])
_HARMLESS = frozenset(["", "none", "null", "true", "false", "bearer", "basic", MASK.lower()])
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

# Each pattern starts at a fixed text or at the edge of a word, so none is slow on long input.
_SHAPES = re.compile(
    r"""-----BEGIN[A-Z ]{0,40}PRIVATE\ KEY[A-Z ]{0,10}-----[\s\S]*?(?:-----END[A-Z ]{0,60}-----|\Z)
    | (?<![\w-]) (?:
        eyJ[\w-]{4,}+\.[\w-]{4,}+(?:\.[\w-]*+){1,3}
      | (?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-|AIza|ya29\.|hf_
          |npm_|pypi-|lsv2_|gsk_|tvly-|whsec_|dapi|SG\.)(?=[\w.-]{0,200}[0-9A-Z])[\w.-]{16,}+
      | A[KS]IA[0-9A-Z]{16}
    )""",
    re.VERBOSE | re.ASCII,
)
# The named group says where the secret is, and is kept.
_AFTER_A_PREFIX = re.compile(
    r"""(?P<user>://[^\s/:@"']{0,256}+:) [^\s/"']{1,512} (?=@)
    | (?P<scheme>\b(?i:bearer|basic)\ ) (?=[\w.~+/=-]{0,200}?(?:[0-9_=]|[a-z][A-Z])) [\w.~+/=-]{8,}+
    | (?P<header>\b(?i:authorization|cookie):\ *+) [^\r\n"']++
    | (?P<webhook>hooks\.slack\.com/\w++/|discord(?:app)?\.com/api/webhooks/|webhook\.office\.com/
        |api\.telegram\.org/bot) [^\s"']++
    | (?P<parameter>[?&](?:key|code)=) [^\s&"']{8,}+""",
    re.VERBOSE | re.ASCII,
)
_NAME = re.compile(
    r"""(?<![\w-]) (?P<name>(?P<option>--)?[\w-]{3,64}+)
    (?: \\?["']?[ \t]{0,8}[:=][ \t]{0,8} | (?(option)\ (?!-)|(?!)) )
    (?: (?:b|\w{1,20}\() (?=["']) )?  # as Python writes bytes or an object""",
    re.VERBOSE | re.ASCII,
)
_VALUE = re.compile(r"""\\"[^"]*+"?|"(?:[^"\\]|\\.)*+"?|'[^']*+'?|[^\s&;,"'{\[(]++""")


def mask(value: Any, max_length: int, *, is_secret: bool = False) -> Any:
    """A copy of a JSON value. Each text in it is cut as by `mask_text`."""
    if isinstance(value, dict):
        return {
            key: _mask_member(_name_of(key, value), each, max_length, is_secret)
            for key, each in value.items()
        }
    if isinstance(value, list):
        return [mask(each, max_length, is_secret=is_secret) for each in value]
    if not isinstance(value, str):
        return value
    return MASK if is_secret and len(value) >= MIN_LENGTH else mask_text(value, max_length)


def mask_text(text: str, max_length: int) -> str:
    """Cuts a longer text to `max_length`, after masking, so that no half of a secret is left."""
    is_cut, text = len(text) > 2 * max_length, text[: 2 * max_length]
    if text.startswith(("{", "[")) and not is_cut:  # as a tool's result mostly is
        value = jsontext.json_or_text(text)
        if not isinstance(value, str) and (masked := mask(value, max_length)) != value:
            text = jsontext.dump(masked)
    text = _SHAPES.sub(MASK, text)
    text = _AFTER_A_PREFIX.sub(lambda found: found[found.lastindex or 0] + MASK, text)
    text = _mask_pairs(text)
    return text[:max_length] + "…" if is_cut or len(text) > max_length else text


def _name_of(key: str, holder: dict[str, Any]) -> str:
    """Headers, variables and tags are often listed as {"name": ..., "value": ...}."""
    if key in ("value", "Value"):
        names = (holder.get(label) for label in ("name", "Name", "key", "Key"))
        return next((name for name in names if isinstance(name, str)), key)
    return key


def _mask_member(key: str, value: Any, max_length: int, is_secret: bool) -> Any:
    if not _names_a_secret(key[:200]):
        return mask(value, max_length, is_secret=is_secret)
    if isinstance(value, dict | list):
        return mask(value, max_length, is_secret=True)
    return value if str(value)[:20].lower() in _HARMLESS else MASK


def _mask_pairs(text: str) -> str:
    pieces, done = [], 0
    for name in _NAME.finditer(text):
        if name.start() >= done and _names_a_secret(name["name"]):
            value = _VALUE.match(text, name.end())
            if value and value[0].strip("\\\"'")[:20].lower() not in _HARMLESS:
                quote = value[0][0] if value[0][0] in "\"'" else ""
                pieces += [text[done : value.start()], quote, MASK, quote]
                done = value.end()
    return "".join([*pieces, text[done:]])


@lru_cache(maxsize=4096)
def _names_a_secret(name: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or words[-1] in _DESCRIBING:
        return words in _SIGN_IN_LINKS
    has_word = any(word in _SECRET_WORDS or word.endswith(_SECRET_ENDINGS) for word in words)
    return has_word or not _SECRET_PAIRS.isdisjoint(pairwise(words))
