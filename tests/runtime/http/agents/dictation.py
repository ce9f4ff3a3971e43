"""Streams each line that is added to the file that the message names, up to the line "."."""

import asyncio
from pathlib import Path

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph


class Reader(BaseChatModel):
    _llm_type = "reader"

    def _generate(self, *_, **options):
        raise NotImplementedError

    async def _astream(self, messages, *_, **options):
        read = 0
        while True:
            for line in Path(messages[-1].text).read_text().splitlines()[read:]:
                if line == ".":
                    return
                read += 1
                yield ChatGenerationChunk(message=AIMessageChunk(line))
            await asyncio.sleep(0.01)


async def dictate(state):
    get_stream_writer()("listening")
    return {"messages": [await Reader().ainvoke(state["messages"])]}


graph = StateGraph(MessagesState).add_node(dictate).add_edge(START, "dictate").compile()
