"""A scripted chat model."""

import asyncio
import json
import re
import uuid
from collections.abc import Callable

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

HANG_UP = "<hang-up>"


class Scripted(BaseChatModel):
    """Says, word by word, what `script` makes of the prompt."""

    script: Callable

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _reply(self, messages):
        reply = self.script(messages)
        return AIMessage(reply) if isinstance(reply, str) else reply

    def _generate(self, messages, *_, **__):
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages))])

    def _stream(self, messages, *_, **__):
        reply = self._reply(messages)
        for word in re.findall(r"\S+\s*", reply.text):
            if word.startswith(HANG_UP):
                raise ConnectionError("the provider hung up")
            yield ChatGenerationChunk(message=AIMessageChunk(word))
        calls = [
            each | {"args": json.dumps(each["args"]), "index": index}
            for index, each in enumerate(reply.tool_calls)
        ]
        yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=calls))

    async def _astream(self, messages, *_, **__):
        for chunk in self._stream(messages):
            await asyncio.sleep(0)
            yield chunk


def says(text):
    return Scripted(script=lambda _: text)


def call(name, /, **args):
    return AIMessage("", tool_calls=[{"name": name, "args": args, "id": uuid.uuid4().hex}])


def calls_then_says(name, text, /, **args):
    return Scripted(script=lambda said: text if said[-1].type == "tool" else call(name, **args))
