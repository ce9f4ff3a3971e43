"""Does what the first word of a message says."""

import asyncio
import json

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from solace_agent_mesh_langgraph import current_task

print("printed on import")


@tool
def forecast(city: str):
    """The weather."""
    return "sunny"


async def obey(state):
    task = current_task()
    word, _, rest = task.text.partition(" ")
    if state["messages"][-1].text == "ask":
        answer = f"Off to {interrupt('Which city?')}"
    elif word == "stream":
        return {"messages": [await GenericFakeChatModel(messages=iter([rest])).ainvoke("")]}
    elif word == "tool":
        get_stream_writer()("Looking it up")
        answer = await forecast.ainvoke({"city": rest})
    elif word == "sleep":
        get_stream_writer()("Sleeping")
        answer = await asyncio.sleep(100)
    elif word == "fail":
        raise ValueError("out of cheese")
    elif word == "file":
        file = {"type": "text-plain", "text": "a,b", "mime_type": "text/plain"}
        answer = [{"type": "text", "text": "Here."}, file | {"extras": {"filename": rest}}]
    elif word == "escape":
        get_stream_writer()("\x1b]0;title\x07")
        answer = "\x1b[2Jclear\x9b1m\rover"
    elif word == "inspect":
        files = {file.name: file.content.decode() for file in task.files}
        answer = json.dumps([task.user_id, task.data, files])
    else:
        print("printed by a node")
        answer = f"{len(state['messages']) // 2 + 1}: {task.text}"
    return {"messages": [AIMessage(answer)]}


graph = StateGraph(MessagesState).add_node(obey).add_edge(START, "obey").compile()
