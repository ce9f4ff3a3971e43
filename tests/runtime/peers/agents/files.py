"""Passes files on to itself. A delegated task lists the files that it gets."""

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

from solace_agent_mesh_langgraph import agent_tools, current_task, handoff


def serve(state):
    if "ask" in state["messages"][-1].text.split():
        interrupt("The list?")
    return {"messages": [AIMessage(str([(f.name, f.content) for f in current_task().files]))]}


def approve(_):
    interrupt("Go on?")


def use(_):
    call = {"name": "peer_Caller", "args": {"task": "list", "files": ["a.txt"]}, "id": "1"}
    return {"messages": [AIMessage("", tool_calls=[call])]}


def route(state):
    is_delegated = "parentTaskId" in current_task().metadata
    word = state["messages"][-1].text.split()[0]
    return "serve" if is_delegated else word if word in builder.nodes else "handoff"


builder = StateGraph(MessagesState).add_node(serve)
builder.add_sequence([approve, ("handoff", handoff("Caller"))])
builder.add_sequence(
    [
        use,
        ("tools", ToolNode(agent_tools("Caller"))),
        ("tell", lambda state: {"messages": [AIMessage(state["messages"][-1].text)]}),
    ]
)
graph = builder.add_conditional_edges(START, route).compile()
