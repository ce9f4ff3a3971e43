"""A turn's sync nodes take a bounded number of threads."""

import asyncio
import operator
import threading
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.func import task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Send

from solace_agent_mesh_langgraph.app import node_threads
from tests.support.deployment import Deployment, OwnSaver, chain, say
from tests.support.exchange import until


@pytest.fixture
async def threads(monkeypatch):
    """Four threads for a turn, or one while eight are busy."""
    for name, count in {"MANY_THREADS": 4, "FEW_THREADS": 1, "CROWDED_THREADS": 8}.items():
        monkeypatch.setattr(node_threads, name, count)
    asyncio.get_running_loop().set_default_executor(threads := node_threads.NodeThreads(16))
    return threads


@pytest.fixture
def gate():
    yield (gate := threading.Event())
    gate.set()


class Mapped(MessagesState):
    done: Annotated[list, operator.add]


def fan_out(node, count=20):
    graph = StateGraph(Mapped).add_node("work", node).add_edge("work", "count")
    graph.add_node("count", lambda state: say(str(len(state["done"]))))
    return graph.add_conditional_edges(START, lambda _: [Send("work", n) for n in range(count)])


def parallel_tools(work):
    def call(state):
        calls = [{"name": "work", "args": {}, "id": str(n)} for n in range(20)]
        return {"messages": [AIMessage("", tool_calls=calls)]}

    return chain(call, ("tools", ToolNode([tool("work", description="d")(lambda: work(0))])))


@pytest.mark.parametrize("build", [fan_out, parallel_tools])
async def test_canceled_fan_outs_leave_few_threads_and_start_no_more(
    threads, gate, build, monkeypatch
):
    def work(_):
        started.append(1)
        gate.wait()

    monkeypatch.setattr(node_threads, "UNHEALTHY_STUCK", 5)
    started, deployment = [], await Deployment.of(build(work))
    for total in (4, 8, 9, 10):
        turn = deployment.send("go", context=str(total))
        await until(lambda total=total: len(started) >= total)
        turn.stop("canceled")
        await turn.finished
        assert threads.stuck == total and threads.healthy
    gate.set()
    await until(lambda: not threads.stuck)
    assert len(started) == 10


async def test_an_async_fan_out_is_not_bounded(threads):
    async def work(n):
        await together.wait()
        return {"done": [n]}

    together = asyncio.Barrier(20)
    assert (await (await Deployment.of(fan_out(work))).ask("go")).content.text == "20"


class SyncSaver(OwnSaver):
    """Each call needs a thread."""

    async def refuse(self, *_, **__):
        raise NotImplementedError

    aget_tuple = aput = aput_writes = refuse


@task
def countdown(n):
    return n and sum(each.result() for each in [countdown(n - 1), countdown(n - 1)])


SUBGRAPH = chain(("inner", lambda _: say("inner"))).compile()


@pytest.mark.parametrize(
    "nested", [lambda: countdown(2).result(), lambda: SUBGRAPH.invoke({"messages": []})]
)
async def test_nodes_that_hold_every_thread_can_wait_for_nested_work(threads, nested):
    def work(n):
        together.wait(30)
        nested()
        return {"done": [n]}

    together = threading.Barrier(4)
    deployment = await Deployment.of(fan_out(work, 8).compile(checkpointer=SyncSaver()))
    assert (await deployment.ask("go")).content.text == "8"


async def test_a_finished_node_is_stored_while_others_wait_for_a_thread(threads, gate):
    def work(n):
        if n:
            gate.wait()
        return {"done": [n]}

    saver = SyncSaver()
    turn = (await Deployment.of(fan_out(work).compile(checkpointer=saver))).send("go")
    await until(
        lambda: any(
            w[1] == "done" for ws in saver.writes.copy().values() for w in ws.copy().values()
        )
    )
    gate.set()
    await turn.finished
