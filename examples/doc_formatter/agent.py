"""Turns raw notes into a Markdown document."""

import os

from langchain_core.messages import SystemMessage
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph

INSTRUCTIONS = """\
Rewrite the user's raw notes as a Markdown document with these sections, in this order:

## Summary
Two or three sentences.

## Technical Details
The facts, as bullets. Keep names, numbers and commands exactly as they are written.

## Action Items
A checklist, with the owner and the date wherever the notes give them.

Add nothing that the notes do not say, and write "None." under a section that they leave empty.
When the user asks for a change, reply with the whole revised document."""

# Reads OPENAI_API_KEY and OPENAI_BASE_URL.
model = ChatOpenAI(model=os.getenv("LLM_MODEL_NAME") or "gpt-4o-mini", stream_usage=True)


async def format_notes(state: MessagesState):
    return {"messages": [await model.ainvoke([SystemMessage(INSTRUCTIONS), *state["messages"]])]}


graph = StateGraph(MessagesState).add_node(format_notes).add_edge(START, "format_notes").compile()
