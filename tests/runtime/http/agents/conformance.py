"""The agent that the A2A conformance kits expect. They choose its behaviour by the message's id."""

import asyncio
import base64

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from solace_agent_mesh_langgraph import current_task


class State(MessagesState):
    structured_response: dict


FILE = {"type": "file", "mime_type": "text/plain", "extras": {"filename": "output.txt"}}
ANSWERS = {
    "artifact-file-url": [FILE | {"url": "https://example.com/output.txt"}],
    "artifact-file": [FILE | {"base64": base64.b64encode(b"tck").decode()}],
    "artifact-text": "Generated text content",
    "message-response": "Direct message response",
}


def stays_open(message_id):
    """The 0.3 kit, whose ids have no `tck-`, sends follow-ups and cancels to plain tasks."""
    return message_id.startswith("tck-input-required") or not message_id.startswith("tck-")


async def act(state):
    message_id = current_task().message_id
    if message_id.startswith("test-resubscribe-message-id"):
        await asyncio.sleep(4)
    elif stays_open(message_id):
        # On a resume, earlier calls return at once and the next one pauses.
        while True:
            interrupt("Anything else?")
    if "artifact-data" in message_id:
        return {"structured_response": {"key": "value", "count": 42}}
    found = (answer for name, answer in ANSWERS.items() if name in message_id)
    return {"messages": [AIMessage(next(found, "Hello from TCK"))]}


graph = StateGraph(State).add_node(act).add_edge(START, "act").compile()
