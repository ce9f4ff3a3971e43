"""Sorts a turn's messages into those for the user, and drafts that a later node has replaced."""

from collections.abc import Container
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from ..guards.policy import StreamPolicy
from ..history import hands_back, messages_in, text_of


class Speech:
    """A held message is a draft if the graph could have judged it, and has then spoken again."""

    def __init__(self, policy: StreamPolicy, silenced: Container[str]) -> None:
        """`silenced` has the replies of the calls that are tagged as not for the user."""
        self._policy, self._silenced = policy, silenced
        self._texts: set[str] = set()
        self._unread: set[str] = set()  # held, and seen by no other node yet
        self._judged: set[str] = set()
        self._step: list[tuple[str, Any]] = []
        self.is_holding = False

    def note(self, node: str, update: Any) -> None:
        """Takes what a node of the outermost graph has returned."""
        self._step.append((node, update))

    def end_step(self) -> None:
        step, self._step = self._step, []
        if self._unread and any(self._policy.source(node).may_judge_messages() for node, _ in step):
            self._judged, self._unread = self._judged | self._unread, set()
        drafts = {*self._judged}
        for node, update in step:
            if texts := [text_of(m) for m in messages_in(update) if isinstance(m, AIMessage)]:
                self._texts -= drafts
                drafts = set()
                self._add(node, texts, has_other_keys=len(update) > 1)

    def said(self, added: list[BaseMessage], before: str | None = None) -> list[str]:
        """The texts for the user among the turn's messages. `before` is a node about to speak."""
        drafts = self._judged if before else set()
        if before and self._policy.source(before).may_judge_messages():
            drafts = drafts | self._unread
        texts = (
            text_of(each) for each in added if isinstance(each, AIMessage) and not hands_back(each)
        )
        return [text for text in dict.fromkeys(texts) if text in self._texts and text not in drafts]

    def _add(self, node: str, texts: list[str], *, has_other_keys: bool) -> None:
        policy = self._policy
        if policy.holds(node):
            self.is_holding = True
            texts = (
                texts[-1:] if policy.is_subgraph(node) else texts
            )  # which returns its drafts too
            # A node's fixed wording is no draft. Another key or an edge may carry a verdict.
            held = {text for text in texts if not policy.source(node).words(text)}
            (self._judged if has_other_keys or policy.routes(node) else self._unread).update(held)
        self._texts.update(text for text in texts if text.strip() and text not in self._silenced)
