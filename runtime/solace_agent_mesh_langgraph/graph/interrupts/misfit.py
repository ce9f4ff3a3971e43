"""Words an error that a node has raised on an answer, for the user who can give another."""

from decimal import InvalidOperation
from typing import Any

from pydantic import ValidationError

from ...tasks import Question
from ..inputs import explain
from .consent import consent, is_bare_no
from .questions import kinds

# What code raises on a value of the wrong form.
_MISFITS = (TypeError, AttributeError, LookupError, AssertionError, ValueError, InvalidOperation)


def may_misfit(question: Question, answer: Any) -> bool:
    """An offered choice cannot have the wrong form, nor can a yes where no form was asked for."""
    is_plain_yes = isinstance(answer, str) and consent(answer) and not question.schema
    return not (is_plain_yes or kinds([question])[0].choices)


def gives_up(answer: Any) -> bool:
    return isinstance(answer, str) and is_bare_no(answer)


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
