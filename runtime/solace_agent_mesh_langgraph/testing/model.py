"""A chat model that follows a script, and can call tools."""

import json
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any, Self

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

Line = str | AIMessage | Exception | Callable[[list[BaseMessage]], str | AIMessage]


class ScriptedModel(BaseChatModel):
    """Gives its replies in turn, word by word. `prompts` has the messages of each call so far.

    A reply is text, a `tool_call()`, any `AIMessage`, an exception to raise, or a function that
    makes a reply from the messages. A function that comes last answers all later calls too.
    """

    # As `Any`, since Pydantic would copy a list, and copies of the model have to share these.
    script: Any
    prompts: Any

    def __init__(self, *replies: Line) -> None:
        super().__init__(script=list(replies), prompts=[])  # type: ignore[call-arg]

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Any, **options: Any) -> Self:
        return self

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self._next_reply(messages))])

    def _stream(
        self, messages: list[BaseMessage], *_: Any, **__: Any
    ) -> Iterator[ChatGenerationChunk]:
        reply = self._next_reply(messages)
        content = reply.content
        for piece in re.findall(r"\s*\S+|\s+", content) if isinstance(content, str) else [content]:
            yield ChatGenerationChunk(message=AIMessageChunk(content=piece))
        calls: list[Any] = [
            {"name": call["name"], "args": json.dumps(call["args"]), "id": call["id"], "index": n}
            for n, call in enumerate(reply.tool_calls)
        ]
        rest = reply.model_dump(
            include={"additional_kwargs", "response_metadata", "usage_metadata"}
        )
        yield ChatGenerationChunk(
            message=AIMessageChunk(content="", tool_call_chunks=calls, **rest)
        )

    def _next_reply(self, messages: list[BaseMessage]) -> AIMessage:
        self.prompts.append(messages)
        if not self.script:
            raise AssertionError(
                f"The script has no reply for call {len(self.prompts)} of the model, which ends "
                f"with: {messages[-1].text[:200]!r}"
            )
        stays = len(self.script) == 1 and callable(self.script[0])
        reply = self.script[0] if stays else self.script.pop(0)
        if isinstance(reply, Exception):
            raise reply
        reply = reply(messages) if callable(reply) else reply
        return reply.model_copy() if isinstance(reply, AIMessage) else AIMessage(reply)


def tool_call(name: str, /, **arguments: Any) -> AIMessage:
    """A reply that calls a tool. For structured output, name its class."""
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": uuid.uuid4().hex}])
