"""A scripted chat model."""

import asyncio
import json

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

USAGE = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}


class Speaker(BaseChatModel):
    """Streams the given pieces."""

    pieces: list
    pause: float = 0

    @property
    def _llm_type(self):
        return "speaker"

    def _generate(self, messages, stop=None, run_manager=None, **_):
        whole = sum((AIMessageChunk(piece) for piece in self.pieces), AIMessageChunk(""))
        return ChatResult(generations=[ChatGeneration(message=AIMessage(whole.content))])

    def _stream(self, messages, stop=None, run_manager=None, **_):
        for piece in self.pieces:
            yield ChatGenerationChunk(message=AIMessageChunk(piece))

    async def _astream(self, messages, stop=None, run_manager=None, **_):
        for chunk in self._stream(messages):
            await asyncio.sleep(self.pause)
            yield chunk


class ToolUser(BaseChatModel):
    """Makes the calls that the user lists as JSON, and like real providers refuses open ones."""

    @property
    def _llm_type(self):
        return "tool-user"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **_):
        called = {call["id"] for each in messages for call in getattr(each, "tool_calls", ())}
        if called != {each.tool_call_id for each in messages if isinstance(each, ToolMessage)}:
            raise ValueError("every tool call needs a result")
        last = messages[-1]
        if isinstance(last, ToolMessage):
            asked = max(i for i, each in enumerate(messages) if isinstance(each, AIMessage))
            reply = AIMessage("Results: " + " | ".join(m.text for m in messages[asked + 1 :]))
        elif last.text.startswith("["):
            calls = [
                {"name": name, "args": args, "id": f"call-{len(messages)}-{number}"}
                for number, (name, args) in enumerate(json.loads(last.text))
            ]
            reply = AIMessage("", tool_calls=calls)
        else:
            reply = AIMessage(f"Heard {last.text}")
        reply.usage_metadata = USAGE
        return ChatResult(generations=[ChatGeneration(message=reply)])
