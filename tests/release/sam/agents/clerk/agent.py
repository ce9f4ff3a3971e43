"""A tool-calling agent whose model obeys the first word of a message. Its tools print what they do.

say TEXT                              answers with TEXT
find | refund | watch | lose ORDER    calls that tool, and answers with its result
recall                                answers with the user's earlier messages
repeat                                answers with its own earlier messages
read                                  describes the attached files
export                                returns orders.csv
shout NAME                            returns an earlier upload in capitals, under two names
"""

import asyncio
import base64
import re
import time
import uuid

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.config import get_stream_writer

from solace_agent_mesh_langgraph import chat_files, send_file

ORDERS = {
    "type": "file",
    "base64": base64.b64encode(b"order,total\nA17,40\n").decode(),
    "mime_type": "text/csv",
    "extras": {"filename": "orders.csv"},
}


def find(order: str) -> str:
    """Finds an order."""
    get_stream_writer()(f"Searching for {order}")
    return f"Order {order} has shipped."


def refund(order: str) -> str:
    """Refunds an order."""
    print(f"refunded {order}", flush=True)
    return f"Order {order} is refunded."


async def watch(order: str) -> str:
    """Waits for an order that never comes."""
    get_stream_writer()(f"Watching {order}")
    try:
        return await asyncio.Future()
    finally:
        print(f"stopped watching {order}", flush=True)


def lose(order: str) -> str:
    """Fails."""
    raise RuntimeError("the password is hunter2")


async def shout(order: str) -> str:
    """Returns a file in capitals."""
    files = {file.name: file for file in await chat_files()}
    for name in ("北京.txt", "上海.txt"):
        send_file(name, name.encode() + (await files[order].read()).upper())
    return f"I had {', '.join(files)}."


TOOLS = [find, refund, watch, lose, shout]


def describe(block):
    if block["type"] == "text":
        return " ".join(re.sub(r"[<>]", " ", block["text"]).split())
    return f"{block['type']} of {len(base64.b64decode(block['base64']))} bytes"


class Model(BaseChatModel):
    model: str = "obedient"
    _llm_type = "obedient"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *_, **options):
        return generate_from_stream(self._stream(messages))

    def _stream(self, messages, *_, **options):
        for chunk in self._chunks(messages):
            yield ChatGenerationChunk(message=chunk)
            time.sleep(0.03)
        usage = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
        yield ChatGenerationChunk(message=AIMessageChunk("", usage_metadata=usage))

    def _chunks(self, messages):
        last = messages[-1]
        first, *attached = last.content_blocks
        command, _, rest = first["text"].partition(" ")
        if last.type == "tool":
            answer = last.text
        elif command in [tool.__name__ for tool in TOOLS]:
            call = {"id": uuid.uuid4().hex, "name": command, "args": {"order": rest}}
            return [AIMessageChunk("", tool_calls=[call])]
        elif command == "export":
            return [AIMessageChunk([{"type": "text", "text": "Here are the orders."}, ORDERS])]
        elif command == "recall":
            answer = f"You said {[m.text for m in messages[:-1] if m.type == 'human']}"
        elif command == "repeat":
            answer = f"I said {[m.text for m in messages if m.type == 'ai']}"
        elif command == "read":
            answer = "I got " + "; ".join(map(describe, attached))
        else:
            answer = rest if command == "say" else f"I cannot follow {last.text!r}"
        return [AIMessageChunk(word) for word in re.split(r"(?= )", answer)]


graph = create_agent(Model(), TOOLS, middleware=[HumanInTheLoopMiddleware({"refund": True})])
