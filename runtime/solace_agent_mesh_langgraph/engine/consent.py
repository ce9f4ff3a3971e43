"""Reads a yes or a no from plain words. Whatever is in doubt is neither."""

import re

_YES = frozenset(
    "yes y yeah yep ok okay sure approve approved approves accept accepted allow confirm "
    "confirmed continue proceed ahead agreed lgtm true".split()
)
_FILLER = frozenset("please thanks thank you i it this that go do the user has and all to".split())
_NO = re.compile(
    r"(no|n|nope|reject|rejected|deny|denied|decline|declined|cancel|stop|abort|false"
    r"|don['\u2019]t|do not)(?![\w'-])(?!\s+(problem|worries|objection|idea))[\s,.:;!-]*",
    re.IGNORECASE,
)


def consent(text: str) -> bool | None:
    """A yes must be nothing but a yes: "yes, but only half" is no approval."""
    text = text.strip().strip("\"'*`")
    words = re.split(r"[\s,.!]+", text.casefold().strip(" .!"))
    if _YES.intersection(words) and set(words) <= _YES | _FILLER:
        return True
    return False if _NO.match(text) else None


def reason_for_refusal(text: str) -> str:
    """The whole of a no that says more than no."""
    return "" if _NO.fullmatch(text.strip()) else text.strip()
