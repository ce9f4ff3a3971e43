"""Reads a yes or a no from plain words. Whatever is in doubt is neither."""

import re

_ASSENT = (
    r"(yes|y|yeah|yep|ok|okay|sure|lgtm|true|agreed|approved|confirmed|accepted"
    r"|(please )?(go ahead|do it|proceed|continue)"
    r"|(i )?(approve|accept|confirm|allow|agree)( (it|this|that|all))?"
    r"|(the )?user (has )?(approved|confirmed)( (it|this))?|yes to all)"
)
_YES = re.compile(
    rf"{_ASSENT}([\s,.!]+(and )?({_ASSENT}|please|thanks|thank you)){{0,4}}[.!]*", re.IGNORECASE
)
_NO = re.compile(
    r"(no|n|nope|reject|rejected|deny|denied|decline|declined|cancel|stop|abort|false"
    r"|don['\u2019]t|do not)(?![\w'-])(?!\s+(problem|worries|objection|idea))[\s,.:;!-]*",
    re.IGNORECASE,
)


def consent(text: str) -> bool | None:
    """A yes must be nothing but a yes: "yes, but only half" is no approval."""
    text = text.strip().strip("\"'*`")
    if _YES.fullmatch(text):
        return True
    return False if _NO.match(text) else None


def reason_for_refusal(text: str) -> str:
    """The whole of a no that says more than no."""
    return "" if _NO.fullmatch(text.strip()) else text.strip()
