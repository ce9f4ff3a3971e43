"""Does what the first word of a message says, with the rest as its argument."""

import asyncio
import json
import os
from pathlib import Path

from langchain_core.messages import AIMessage
from langgraph.config import get_config, get_store, get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import get_runtime
from langgraph.types import interrupt
from langgraph_sdk.runtime import ServerRuntime

from solace_agent_mesh_langgraph import agent_tools, ask_agent, current_task


async def echo(text, state):
    return text


async def history(_, state):
    return [message.text for message in state["messages"][:-1]]


async def who(_, state):
    task = current_task()
    return [task.user_id, task.subject, task.roles, task.scopes]


async def user(_, state):
    config, user = get_config(), get_runtime().server_info.user
    given = config["configurable"]
    assert given["langgraph_auth_user"] is user
    assert given["langgraph_auth_user_id"] == user.identity == user["identity"] == given["user_id"]
    owner = config["metadata"].get("owner")
    return [user.identity, given["langgraph_auth_permissions"], user.get("team"), owner]


async def sleep(seconds, state):
    get_stream_writer()("sleeping")
    await asyncio.sleep(float(seconds))
    return "awake"


async def question(_, state):
    return interrupt("Which city?")


async def files(_, state):
    return [file.content and file.content.decode() for file in current_task().files]


async def call(order, state):
    agent, _, text = order.partition(" ")
    reply = await ask_agent(agent, text, timeout=2 if agent == "Mail" else None)
    return [reply.state, reply.text]


async def crash(order, state):
    """Waits to be killed on its first attempt, and then does as the rest says."""
    if not (attempted := Path(os.environ["ATTEMPTS_DIR"], order)).exists():
        attempted.touch()
        await asyncio.Event().wait()
    return await run(order, state)


async def offered(names, state):
    listed = json.loads(await agent_tools()[0].ainvoke({}))
    return [each["name"] for each in listed], [each.name for each in agent_tools(names.split())]


async def store(order, state):
    method, *arguments = json.loads(order)
    arguments = [tuple(each) if isinstance(each, list) else each for each in arguments]
    if method.startswith("a"):
        found = await getattr(get_store(), method)(*arguments)
    else:
        found = await asyncio.to_thread(getattr(get_store(), method), *arguments)
    found = found if isinstance(found, list) else [found] if found else []
    return [getattr(each, "value", each) for each in found]


async def remember(text, state):
    namespace = ("memories", get_config()["configurable"]["user_id"])
    if text:
        await get_store().aput(namespace, text, {})
    return sorted(item.key for item in await get_store().asearch(namespace))


async def run(order, state):
    word, _, rest = order.partition(" ")
    return await globals()[word](rest, state)


async def node(state):
    result = await run(state["messages"][-1].text.partition("\n")[0], state)
    return {"messages": [AIMessage(result if isinstance(result, str) else json.dumps(result))]}


graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile()


def factory(runtime: ServerRuntime):
    """Answers Bo's "built" with what it has seen, and anything else as `graph` does."""
    user, peers = runtime.ensure_user(), [each.name for each in agent_tools("Two")]
    if runtime.execution_runtime and user.identity == "bo":
        runtime.store.put(("built",), "last", {"for": user.identity})

    async def built(state):
        if state["messages"][-1].text != "built":
            return await node(state)
        kept = await get_store().aget(("built",), "last")
        seen = [user.is_authenticated, user.get("team"), kept.namespace, kept.value["for"], peers]
        return {"messages": [AIMessage(json.dumps(seen))]}

    return StateGraph(MessagesState).add_node(built).add_edge(START, "built")
