"""Words an error that a node has raised on an answer, for the user who can give another."""

from decimal import InvalidOperation
from typing import Any

from pydantic import ValidationError

from ...tasks import Question
from ..inputs import explain
from .consent import is_bare_no
from .questions import kinds

# What code raises on a value of the wrong form.
_MISFITS = (TypeError, AttributeError, LookupError, AssertionError, ValueError, InvalidOperation)


def may_misfit(question: Question, answer: Any) -> bool:
    """A choice that the question offered cannot have the wrong form, and a no is the way out."""
    is_no = isinstance(answer, str) and is_bare_no(answer)
    return not (is_no or kinds([question])[0].choices)


def explain_misfit(error: BaseException) -> str | None:
    """None for any other kind of error. Only its type is told, since its text may hold a secret."""
    if isinstance(error, ValidationError):
        return f"That answer does not fit. {explain(error)}"
    if isinstance(error, _MISFITS):
        return (
            f"That answer does not fit: the step stopped partway, with {type(error).__name__}. "
            'Answer again, or reply "cancel".'
        )
    return explain_misfit(error.__cause__) if error.__cause__ else None
