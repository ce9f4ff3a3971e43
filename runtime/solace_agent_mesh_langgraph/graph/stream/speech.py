"""Sorts a turn's messages into those for the user, and drafts that a later node has replaced."""

from collections.abc import Container
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from ..guards import StreamPolicy
from ..messages import hands_back, messages_in
from ..models.replies import text_of


class Speech:
    """A held message is a draft if the graph could have judged it, and has then spoken again."""

    def __init__(self, policy: StreamPolicy, silenced: Container[str]) -> None:
        """`silenced` has the replies of the calls that are tagged as not for the user."""
        self._policy, self._silenced = policy, silenced
        self._texts: set[str] = set()
        self._held: dict[str, str] = {}  # the held texts, each with its node
        self._judged: set[str] = set()
        self._step: list[tuple[str, Any]] = []
        self.is_holding = False

    def note(self, node: str, update: Any) -> None:
        """Takes what a node of the outermost graph has returned."""
        if not self._policy.is_harmless(node):
            self._step.append((node, update))

    def end_step(self) -> None:
        step, self._step = self._step, []
        for node, _ in step if self._held else ():
            if self._policy.source(node).may_judge_messages():
                self._judged.update(text for text, by in self._held.items() if by != node)
        drafts = {*self._judged}
        for node, update in step:
            if replies := [each for each in messages_in(update) if isinstance(each, AIMessage)]:
                self._texts -= drafts
                drafts = set()
                self._add(node, replies, has_other_keys=len(update) > 1)

    def said(self, added: list[BaseMessage], before: str | None = None) -> list[str]:
        """The texts for the user among the turn's messages. `before` is a node about to speak."""
        drafts = self._judged if before else set()
        if before and self._policy.source(before).may_judge_messages():
            drafts = drafts | self._held.keys()
        texts = (
            text_of(each) for each in added if isinstance(each, AIMessage) and not hands_back(each)
        )
        return [text for text in dict.fromkeys(texts) if text in self._texts and text not in drafts]

    def _add(self, node: str, replies: list[AIMessage], *, has_other_keys: bool) -> None:
        policy, is_held = self._policy, self._policy.holds(node)
        # A held subgraph returns its drafts too.
        for reply in replies[-1:] if is_held and policy.is_subgraph(node) else replies:
            if (text := text_of(reply)).strip() and text not in self._silenced:
                self._texts.add(text)
                self.is_holding |= is_held
                if is_held and not policy.source(node).words(text):
                    self._held[text] = node
                    # Another key or an edge may carry a verdict, unless the edge is to the tools.
                    if (has_other_keys or policy.routes(node)) and not reply.tool_calls:
                        self._judged.add(text)
