"""Holds a graph's answer against the way in which its models ended."""

from dataclasses import replace

from langchain_core.messages import AIMessage, BaseMessage

from ...tasks import Content
from ..models.replies import ending_of, failure_of, says_nothing, text_of, with_notes
from ..models.watch import model_watch
from ..outputs import NO_ANSWER


def checked(answer: Content, added: list[BaseMessage]) -> Content:
    """Marks an answer that broke off. Raises `ModelFailure` for one that is only a preamble."""
    watch = model_watch.get()
    assert watch
    watch.check_limits()
    # The turn's messages include those of an attempt that died.
    replies = [each for each in added if isinstance(each, AIMessage)]
    last = watch.last_reply or next((each for each in replies[-1:] if each.response_metadata), None)
    ending = last and ending_of(last)
    if last and ending and says_nothing(last) and _was_the_answer(last, added, answer):
        raise failure_of(last, "")
    if last and ending and not (answer.data or answer.files):
        preambles = [text_of(each) for each in (*replies, last) if _leads_on(each)]
        results = (each.text for each in added if each.type == "tool")
        if answer.text in (NO_ANSWER, *preambles, *results):
            said = answer.text if answer.text in preambles else ""
            raise failure_of(last, said)
    # With no messages, the last reply has gone into the answer in some form, such as parsed JSON.
    parsed = last if not added and answer.data else None
    return replace(answer, text=with_notes(answer.text, (*replies, *watch.broken), parsed))


def _was_the_answer(reply: AIMessage, added: list[BaseMessage], answer: Content) -> bool:
    """For a reply with no text. A supervisor may leave the last word to its worker."""
    if not added:
        return not answer.files
    is_blocked = ending_of(reply) != "empty" and not _leads_on(reply)
    return is_blocked and added[-1].type == "ai" and added[-1].id == reply.id


def _leads_on(reply: AIMessage) -> bool:
    """Whether the model meant to go on after it."""
    return bool(reply.tool_calls or reply.invalid_tool_calls) or ending_of(reply) in (
        "malformed",
        "paused",
    )
