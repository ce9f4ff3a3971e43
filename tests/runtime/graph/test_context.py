"""A run's context, and factories that build a graph for each run."""

import asyncio
import gc
import weakref
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config, get_store
from langgraph.runtime import get_runtime
from langgraph.types import Send, interrupt
from pydantic import BaseModel

from solace_agent_mesh_langgraph import current_task
from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.settings.agent import ContextSettings
from solace_agent_mesh_langgraph.settings.storage import StorageSettings
from solace_agent_mesh_langgraph.storage import make_storage
from tests.support.deployment import (
    START,
    Deployment,
    MessagesState,
    OwnSaver,
    StateGraph,
    chain,
    request,
    say,
)


@dataclass
class Plain:
    region: str
    user_id: str
    tone: str = "plain"


class Checked(BaseModel):
    region: str
    user_id: str
    tone: str = "plain"


class Loose(TypedDict):
    region: str
    user_id: str
    tone: str


def settings(text='{"region": "eu", "other": "SECRET"}', keys="tone"):
    return ContextSettings.from_env({"AGENT_CONTEXT": text, "AGENT_CONTEXT_REQUEST_KEYS": keys})


def asking_for(**values):
    return {"metadata": {"context": values}}


def tone(state):
    return say(f"{get_runtime().context.tone} {get_config()['configurable'].get('tone')}")


async def said(deployment, text="hi", **fields):
    return (await deployment.ask(text, **fields)).content.text


@pytest.mark.parametrize("schema", [Plain, Checked, Loose])
async def test_values_fill_context_and_configurable(schema):
    def node(state, config):
        context = get_runtime().context
        found = context if schema is Loose else vars(context)
        return say(f"{sorted(found.values())} {config['configurable']['other']}")

    deployment = await Deployment.of(chain(node, context_schema=schema), context=settings())
    assert await said(deployment, **asking_for(tone="warm")) == "['ada', 'eu', 'warm'] SECRET"


@pytest.mark.parametrize("given", [{"region": "us"}, {"user_id": "bob"}, {"tone": 5}, ["tone"]])
async def test_a_request_sets_only_listed_keys_to_fitting_values(given):
    deployment = await Deployment.of(chain(tone, context_schema=Plain), context=settings())
    refusal = await deployment.ask("hi", metadata={"context": given})
    assert refusal.state == "failed" and "tone" in refusal.content.text
    assert await said(deployment) == "plain None"


@pytest.mark.parametrize(
    ("text", "keys"),
    [("{SECRET", ""), ("[]", ""), ('{"user_id": 1}', ""), ("", "thread_id"), ("", "__pregel_read")],
)
def test_bad_settings_are_refused_and_not_shown(text, keys):
    with pytest.raises(SetupError, match="AGENT_CONTEXT") as raised:
        settings(text, keys)
    assert "SECRET" not in str(raised.value)


async def test_the_start_names_a_field_that_is_missing_or_wrong(caplog):
    graph = chain(tone, context_schema=Plain)
    await Deployment.of(graph)
    assert "no value for: region." in caplog.text
    for text in ('{"tone": "warm"}', '{"region": 5}'):
        with pytest.raises(SetupError, match="region"):
            await Deployment.of(graph, context=settings(text))


async def test_a_requests_values_hold_until_its_run_ends(storage):
    def twice(state):
        interrupt("One?"), interrupt("Two?")

    graph = chain(twice, ("more", lambda _: say(interrupt("Three?"))), tone, context_schema=Plain)
    for first, last in ((asking_for(tone="warm"), "warm warm"), ({}, "plain None")):
        for fields in (first, {}, asking_for(tone="cold"), {}):
            answer = await said(await Deployment.of(graph, storage, settings()), **fields)
        assert answer == last


async def test_no_value_reaches_a_checkpoint():
    saver = OwnSaver()
    graph = chain(("inner", chain(tone).compile()), context_schema=Plain).compile(saver)
    deployment = await Deployment.of(graph, context=settings())
    assert await said(deployment, **asking_for(tone="SECRET")) == "SECRET SECRET"
    stored = [each.metadata for each in saver.list(None)]
    assert stored and "SECRET" not in str(stored)


async def test_the_agent_servers_keys_are_set_and_spare_a_graph_that_a_node_invokes():
    inner = chain(("echo", lambda state: say(state["messages"][-1].text))).compile(InMemorySaver())

    def node(state, config):
        for word in ("one", "two"):
            result = inner.invoke({"messages": [word]}, {"configurable": {"thread_id": "own"}})
        known = config["configurable"]
        assert known["assistant_id"] == config["metadata"]["assistant_id"]
        words = known["graph_id"], known["run_id"].replace("-", ""), known["bound"]
        return say(" ".join((*words, result["messages"][-1].text)))

    graph, sent = chain(node).compile().with_config(configurable={"bound": "kept"}), request("hi")
    assert await said(await Deployment.of(graph), sent) == f"A {sent.turn_id} kept two"


async def test_one_of_two_sent_tasks_can_be_answered():
    builder = StateGraph(MessagesState).add_node("ask", lambda side: say(interrupt(side["text"])))
    builder.add_conditional_edges(START, lambda _: [Send("ask", {"text": t}) for t in "LR"])
    deployment = await Deployment.of(builder)
    await deployment.ask("go")
    assert len((await deployment.ask("2: up")).questions) == 1


async def test_a_config_factory_builds_for_each_run_and_no_graph_is_kept(storage):
    built = weakref.WeakSet()

    def factory(config):
        def node(state):
            return say(f"{config['configurable']['user_id']} {interrupt('Sure?')}")

        built.add(node)
        return chain(node)

    deployment = await Deployment.of(factory, storage)
    for user in ("ada", "bob", "cy"):
        await deployment.ask("go", user=user)
        assert await said(deployment, "yes", user=user) == f"{user} yes"
    gc.collect()
    assert len(built) <= 2  # that of the start-up, and the last turn's


async def test_a_factory_that_asks_for_the_task_is_told_what_to_use():
    def factory():
        return current_task()

    with pytest.raises(SetupError, match="give the factory a `config` parameter"):
        await Deployment.of(factory)


async def test_a_factory_keeps_the_checkpointer_of_its_first_graph():
    def factory(config):
        return chain(("count", lambda s: say(str(len(s["messages"]))))).compile(InMemorySaver())

    deployment = await Deployment.of(factory)
    assert [await said(deployment), await said(deployment)] == ["1", "3"]


async def test_a_runs_resources_close_however_it_ends(storage):
    events, is_waiting = [], asyncio.Event()

    async def node(state):
        if (text := state["messages"][-1].text) == "wait":
            is_waiting.set()
            await asyncio.Event().wait()
        return say(str(1 / int(text)))

    @asynccontextmanager
    async def factory(config):
        events.append("open")
        try:
            yield chain(node)
        finally:
            events.append("close")
            if config["configurable"]["user_id"] == "ada":
                raise OSError("cannot close")

    deployment = await Deployment.of(factory, storage)
    assert await said(deployment, "2") == "0.5"
    assert "ZeroDivisionError" in await said(deployment, "0")
    turn = deployment.send("wait")
    await is_waiting.wait()
    turn.stop("timeout")
    await turn.finished
    assert events == ["open", *["open", "close"] * 3]


@pytest.mark.newer_langgraph
async def test_a_factory_gets_the_server_runtime():
    from langgraph_sdk import Auth
    from langgraph_sdk.runtime import ServerRuntime

    async def recall(state):
        return say((await get_store().aget(("seen",), "last")).value["text"])

    async def factory(runtime: ServerRuntime[Plain], config):
        user = runtime.ensure_user().identity
        assert isinstance(runtime.user, Auth.types.BaseUser) and not runtime.user.is_authenticated
        if run := runtime.execution_runtime:
            text = f"{user} {run.context.region} {run.context.tone} {runtime.access_context}"
            await runtime.store.aput(("seen",), "last", {"text": text})
        return chain(recall).compile(store=runtime.store)

    deployment = await Deployment.of(factory, context=settings())
    assert await said(deployment, **asking_for(tone="dry")) == "ada eu dry threads.create_run"


async def test_a_requests_values_reach_the_replica_that_takes_over_its_answer(postgres_server):
    is_waiting = asyncio.Event()

    async def stall(state):
        if not is_waiting.is_set():
            is_waiting.set()
            await asyncio.Event().wait()

    graph = chain(("ask", lambda _: say(interrupt("Sure?"))), stall, tone, context_schema=Plain)
    storage = make_storage(StorageSettings(database_url=postgres_server.new_database()), "A", "ns")
    await storage.open()
    try:
        first = await Deployment.of(graph, storage, settings())
        await first.ask("go", **asking_for(tone="warm"))
        turn = first.send(answer := request("yes"))
        await is_waiting.wait()
        turn.stop("shutdown")
        await turn.finished
        assert await said(await Deployment.of(graph, storage, settings()), answer) == "warm warm"
    finally:
        await storage.close()
