"""No step starts and nothing is stored once a turn has been stopped or has failed."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_store
from langgraph.func import entrypoint, task
from langgraph.graph import START
from langgraph.prebuilt import InjectedStore, ToolNode
from langgraph.store.base import BaseStore, PutOp
from langgraph.store.memory import InMemoryStore

from solace_agent_mesh_langgraph.engine.turn import TaskStopped, active_turn, check_write
from tests.support.deployment import Deployment, chain, say
from tests.support.exchange import until

NOTHING = {"messages": []}


class Straggler:
    """A sync node that is held up in its first payment until its turn has ended."""

    def __init__(self, work):
        self.work, self.payments, self.error = work, 0, None
        self.gate, self.ended = threading.Event(), threading.Event()

    def pay(self, *_):
        self.payments += 1
        assert self.gate.wait(30)
        return {}

    def node(self, state, config):
        if state["messages"][-1].text != "go" or self.payments:
            return say("fine")
        try:
            self.work(self.pay, config)
        except Exception as error:
            self.error = error
        self.ended.set()
        return {}

    async def outlive(self, deployment, reason="canceled", meanwhile=None):
        turn = deployment.send("go")
        await until(lambda: self.payments or self.error)
        assert not self.error
        if reason:
            turn.stop(reason)
        await turn.finished
        if meanwhile:
            await deployment.ask(meanwhile)
        self.gate.set()
        await until(self.ended.is_set)


def payer(pay, **options):
    return chain(*((name, lambda _: pay()) for name in "abc")).compile(**options)


def agent_loop(pay, config):
    @tool
    def transfer() -> str:
        """Pays."""
        return str(pay())

    class Model(GenericFakeChatModel):
        def bind_tools(self, *_, **__):
            return self

    calls = [AIMessage("", tool_calls=[{"name": "transfer", "args": {}, "id": n}]) for n in "abc"]
    model = Model(messages=iter([*calls, "paid"]), disable_streaming=True)
    create_agent(model, [transfer]).invoke({"messages": ["pay"]})


def functional(pay, config):
    step = task(lambda: pay(), name="pay")
    entrypoint()(lambda _: [step().result() for _ in range(3)]).invoke("go")


def in_a_bare_thread(pay, config):
    with ThreadPoolExecutor() as threads:
        threads.submit(payer(pay, checkpointer=False).invoke, NOTHING, config).result()


def bare_tool(pay, config):
    transfer = tool("transfer", description="Pays.")(lambda: pay())
    for _ in range(3):
        transfer.invoke({})


SUB_AGENTS = {
    "plain": lambda pay, _: payer(pay).invoke(NOTHING),
    "given the config": lambda pay, config: payer(pay).invoke(NOTHING, config),
    "no checkpointer": lambda pay, _: payer(pay, checkpointer=False).invoke(NOTHING),
    "own callbacks": lambda pay, _: payer(pay).invoke(NOTHING, {"callbacks": []}),
    "own loop": lambda pay, _: asyncio.run(payer(pay, checkpointer=False).ainvoke(NOTHING)),
    "batch": lambda pay, _: RunnableLambda(pay).batch([1, 2, 3], {"max_concurrency": 1}),
    **{each.__name__: each for each in (agent_loop, functional, in_a_bare_thread, bare_tool)},
}


@pytest.mark.parametrize("kind", SUB_AGENTS)
async def test_a_cancel_stops_a_sub_agent(kind):
    straggler = Straggler(SUB_AGENTS[kind])
    await straggler.outlive(await Deployment.of(chain(straggler.node)))
    assert straggler.payments == 1 and isinstance(straggler.error, TaskStopped)


@pytest.mark.parametrize("reason", ["timeout", "shutdown", "lost"])
async def test_so_does_every_other_stop(reason):
    straggler = Straggler(SUB_AGENTS["no checkpointer"])
    deployment = await Deployment.of(chain(straggler.node))
    claim = deployment.storage.claim

    async def claim_and_expire(request):
        """A lost lease is free to be claimed again, here by the same turn."""
        for lease in list(deployment.storage._leases.values()):
            await lease.release()
        return await claim(request)

    deployment.storage.claim = claim_and_expire
    await straggler.outlive(deployment, reason)
    assert straggler.payments == 1 and isinstance(straggler.error, TaskStopped)


async def test_so_does_the_failure_of_another_node():
    async def fail(state):
        await until(lambda: straggler.payments)
        raise ValueError

    straggler = Straggler(SUB_AGENTS["no checkpointer"])
    graph = chain(straggler.node).add_node(fail).add_edge(START, "fail")
    await straggler.outlive(await Deployment.of(graph), None)
    assert straggler.payments == 1 and isinstance(straggler.error, TaskStopped)


async def test_a_sub_agent_stores_no_further_checkpoint_in_a_checkpointer_of_its_own():
    saver, thread = InMemorySaver(), {"configurable": {"thread_id": "own"}}
    straggler = Straggler(lambda pay, _: payer(pay, checkpointer=saver).invoke(NOTHING, thread))
    await straggler.outlive(await Deployment.of(chain(straggler.node)))
    assert max(each.metadata["step"] for each in saver.list(thread)) == 0


async def test_a_subgraph_without_a_checkpointer_runs_to_its_end():
    steps = []
    inner = payer(lambda: steps.append("paid"), checkpointer=False)
    graph = chain(("inner", inner), ("invoke", lambda _: inner.invoke(NOTHING) and say("done")))
    assert (await (await Deployment.of(graph)).ask("go")).content.text == "done"
    assert len(steps) == 6


async def test_an_async_node_can_clean_up_but_not_go_on():
    async def node(state):
        with suppress(asyncio.CancelledError):
            steps.append("waiting")
            await asyncio.Event().wait()
        await get_store().aput(("locks",), "order", {"held": False})
        await payer(lambda: steps.append("paid"), checkpointer=False).ainvoke(NOTHING)

    steps, store = [], InMemoryStore()
    turn = (await Deployment.of(chain(node).compile(store=store))).send("go")
    await until(lambda: steps)
    turn.stop("canceled")
    await turn.finished
    assert steps == ["waiting"] and store.get(("locks",), "order").value == {"held": False}


WRITES = {
    "put": lambda store: store.put(("notes",), "drink", {"text": "stale"}),
    "aput": lambda store: asyncio.run(store.aput(("notes",), "drink", {"text": "stale"})),
    "delete": lambda store: store.delete(("notes",), "drink"),
    "adelete": lambda store: asyncio.run(store.adelete(("notes",), "drink")),
    "batch": lambda store: store.batch([PutOp(("notes",), "drink", None)]),
    "abatch": lambda store: asyncio.run(store.abatch([PutOp(("notes",), "drink", None)])),
}


async def notes(state, runtime):
    if (said := state["messages"][-1].text) == "remember":
        await runtime.store.aput(("notes",), "drink", {"text": "tea"})
    elif said == "recall":
        return say((await runtime.store.aget(("notes",), "drink")).value["text"])
    return {}


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("write", WRITES)
async def test_a_stopped_node_cannot_overwrite_a_later_turn(write, is_own):
    straggler = Straggler(lambda pay, _: (pay(), WRITES[write](get_store())))
    graph = chain(notes, ("straggle", lambda s, config: straggler.node(s, config) and {}))
    deployment = await Deployment.of(graph.compile(store=InMemoryStore() if is_own else None))
    await straggler.outlive(deployment, "timeout", meanwhile="remember")
    assert isinstance(straggler.error, TaskStopped)
    assert (await deployment.ask("recall")).content.text == "tea"


async def test_a_write_is_refused_if_its_turn_ends_while_it_is_embedded():
    def write(pay, config):
        embed.pay = pay
        store.put(("notes",), "drink", {"text": "stale"})

    def embed(texts):
        embed.pay()
        return [[1.0]]

    straggler = Straggler(write)
    deployment = await Deployment.of(chain(straggler.node))
    store = deployment.storage.make_store({"index": {"embed": embed, "dims": 1}})
    store.before_write = check_write
    await straggler.outlive(deployment)
    assert isinstance(straggler.error, TaskStopped)


async def test_a_tool_gets_the_graphs_own_store_with_its_class_and_methods():
    class Notes(InMemoryStore):
        def describe(self):
            return "mine"

    @tool
    def describe(store: Annotated[Notes, InjectedStore()]) -> str:
        """Names the store."""
        assert isinstance(store, BaseStore)
        return store.describe()

    def call(state):
        return {
            "messages": [AIMessage("", tool_calls=[{"name": "describe", "args": {}, "id": "1"}])]
        }

    graph = chain(
        call, ("tools", ToolNode([describe])), ("end", lambda s: say(s["messages"][-1].text))
    )
    deployment = await Deployment.of(graph.compile(store=Notes()))
    assert (await deployment.ask("go")).content.text == "mine"


async def test_background_work_of_a_completed_turn_goes_on():
    async def reflect():
        await active_turn.get().finished
        await get_store().aput(("notes",), "drink", {"text": "tea"})

    async def node(state):
        background.append(asyncio.create_task(RunnableLambda(in_two_steps).ainvoke(None)))
        return say("noted")

    async def in_two_steps(_):
        await reflect()
        return await RunnableLambda(lambda _: get_store().get(("notes",), "drink")).ainvoke(None)

    background = []
    assert (await (await Deployment.of(chain(node))).ask("go")).state == "completed"
    assert (await background[0]).value == {"text": "tea"}
