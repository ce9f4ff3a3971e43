"""Reads a yes or a no from plain words. Whatever is in doubt is neither."""

import re
import sys
import unicodedata
from enum import StrEnum
from typing import Any, Self

from ..compat import allow_in_checkpoints

# By language: the words for yes, for no, and the courtesies that change neither.
_WORDS = {
    "en": (
        "yes|y|yeah|yep|ok|okay|sure|lgtm|true|agreed|approved|confirmed|accepted|yes to all"
        "|(please )?(go ahead|do it|proceed|continue)|(the )?user (has )?(approved|confirmed)"
        "( (it|this))?|(i )?(approve|accept|confirm|allow|agree)( (it|this|that|all))?",
        "no|n|nope|nah|rejected|reject|deny|denied|declined|decline|cancel|stop|abort|false"
        "|(please )?(don['\u2019]?t|do not)( do (it|that))?",
        "please|thanks|thank you",
    ),
    "de": ("ja|einverstanden", "nein|abbrechen", "bitte|danke"),
    "es": ("sí|si|de acuerdo", "cancelar", "por favor|gracias"),
    "fr": ("oui|d['\u2019]accord", "non|annuler", "merci|s['\u2019]il vous plaît"),
    "it": ("sì|va bene", "annulla", "per favore|grazie"),
    "nl": ("akkoord", "nee", "graag|bedankt"),
    "pl": ("tak", "nie", "proszę|dziękuję"),
    "pt": ("sim", "não|nao", "obrigad[oa]"),
    "sv": ("javisst", "nej|nei", "tack"),
    "tr": ("evet", "hay[\u0131i]r", "lütfen"),
    "ru": ("да", "нет", "пожалуйста|спасибо"),
    "ar": ("نعم", "لا", "شكرا"),
    "hi": ("हाँ|हां", "नहीं", "धन्यवाद"),
    "ja": ("はい", "いいえ", "お願いします"),
    "ko": ("네|예", "아니요|아니오|아뇨", "감사합니다"),
    "zh": ("是的?|好的?|同意|[确確][认認]", "不是?|否|不要|不同意|取消", "[谢謝]{2}"),
}
_YES, _NO, _COURTESY = ("|".join(column) for column in zip(*_WORDS.values(), strict=True))
_STOP = ".!\u3002\u0964"
_PAUSE = f"{_STOP},:;\u3001\u060c"


def _nothing_but(words: str) -> re.Pattern[str]:
    more = rf"[\s{_PAUSE}]+(and )?({words}|{_COURTESY})"
    return re.compile(rf"\u00a1?({words})({more}){{0,4}}[{_STOP}]*", re.IGNORECASE)


# These refuse only when they stand alone: "never mind the cost" does not.
_NO_ALONE = (
    "no way|no no|never|negative|not (now|yet)|(absolutely|definitely|of course) not|不用了?"
)
_BARE_YES, _BARE_NO = _nothing_but(_YES), _nothing_but(f"{_NO}|{_NO_ALONE}")
# Other languages' words also begin sentences that are no refusal, such as "non c'è problema".
_NO_AND_REASON = re.compile(
    rf"({_WORDS['en'][1]})(?![\w'-])(?!\s+(problem|worries|objection|idea|hay))|({_NO})\s*[{_PAUSE}]",
    re.IGNORECASE,
)
_WORD_END = r"(?![a-z\u00e0-\u00ff])"
_DOUBT = (
    "not (ok|okay|this|that|today)|wait|hold (on|off|it)|skip|refuse|keep(?! \\w)|(keep|leave) it$|"
    "(i|we)('d)? (don['\u2019]?t|do not|rather not)"
)
_FIRST_NO = re.compile(
    rf"\W*(({_COURTESY}|sorry|actually|um+|hm+|oh|i|we)\W+)*({_NO}|{_NO_ALONE}|{_DOUBT}){_WORD_END}",
    re.IGNORECASE,
)
# A yes also counts after a label, as in "1: yes", since the text may go on to another agent.
_FIRST_YES = re.compile(rf"(^|: )\W*({_YES}|edit){_WORD_END}", re.IGNORECASE | re.MULTILINE)


def consent(text: str) -> bool | None:
    """A yes must be nothing but a yes: "yes, but only half" is no approval."""
    if _BARE_YES.fullmatch(_unquoted(text)):
        return True
    return False if is_bare_no(text) or _NO_AND_REASON.match(_unquoted(text)) else None


def is_bare_no(text: str) -> bool:
    return bool(_BARE_NO.fullmatch(_unquoted(text)))


def begins_with_no(text: str) -> bool:
    """Errs towards a refusal: even "no problem" counts."""
    return bool(_FIRST_NO.match(_unquoted(text[:200])))


def begins_with_yes(text: str) -> bool:
    """Errs towards an approval: even "yes, but only half" counts."""
    return bool(_FIRST_YES.search(_unquoted(text[:200])))


def _unquoted(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().strip("\"'*`")


class BareNo(StrEnum):
    """The text as it was typed, but false, so that a refusal cannot pass for a yes.

    It is an enum because LangGraph would store any other kind of `str` as plain text, which is
    true again when it is loaded. Checkpoints name this class, so it cannot move.
    """

    NO = "no"

    @classmethod
    def _missing_(cls, value: object) -> Self:
        member = str.__new__(cls, value)
        member._name_ = member._value_ = str(value)
        return member

    def __bool__(self) -> bool:
        # True for LangChain alone, whose `text or ""` would drop the words from a message.
        return bool(sys._getframe(1).f_globals.get("__name__", "").startswith("langchain_core."))

    def strip(self, chars: str | None = None) -> Self:
        return type(self)(super().strip(chars))

    def lower(self) -> Self:
        return type(self)(super().lower())

    def casefold(self) -> Self:
        return type(self)(super().casefold())

    def __repr__(self) -> str:
        return repr(self.value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), (self.value,)


allow_in_checkpoints(BareNo)
