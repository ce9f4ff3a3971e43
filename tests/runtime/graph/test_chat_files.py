"""`send_file()` and `chat_files()`."""

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, RetryPolicy, interrupt

from solace_agent_mesh_langgraph import chat_files, send_file
from solace_agent_mesh_langgraph.files import make_artifacts
from solace_agent_mesh_langgraph.mesh.attachments import Attachments
from solace_agent_mesh_langgraph.settings.storage import FileSettings
from solace_agent_mesh_langgraph.tasks import Content, File
from tests.runtime.graph.scripted import calls_then_says
from tests.support.deployment import Deployment, Listener, OwnSaver, chain, request, say
from tests.support.python import run_python

NOTE = File("note.txt", "text/plain", b"hello\0" * 9000)


def names(outcome):
    assert outcome.state != "failed", outcome.content.text
    return [file.name for file in outcome.content.files]


def sends(name):
    """A node whose file differs on each run, as one with a time stamp in it does."""
    return name, lambda _: send_file(name, uuid.uuid4().hex)


async def listing(_):
    found = [(f.name, f.size, (await f.read())[:5]) for f in await chat_files()]
    return say(str(found))


async def test_a_sync_tool_reads_an_earlier_upload_and_returns_a_file(storage):
    def shout() -> str:
        """Returns the first file in capitals."""
        first, *_ = asyncio.run(chat_files())
        send_file("loud.txt", asyncio.run(first.read()).upper())
        return "sent"

    graph = create_agent(calls_then_says("shout", "Done."), [shout])
    await (await Deployment.of(graph, storage)).ask(Content("keep", files=[NOTE]))
    reply = await (await Deployment.of(graph, storage)).ask("shout it")
    assert reply.content == Content(
        "Done.", [], [File("loud.txt", "text/plain", b"HELLO\0" * 9000)]
    )


async def test_a_chat_has_its_own_files_in_order_until_it_is_erased(storage):
    def work(state):
        said = state["messages"][-1].text
        if said.startswith("fail"):
            raise ValueError("refused")
        if said.startswith("make"):
            send_file(said, b"")

    agent = await Deployment.of(chain(work, listing), storage)
    await agent.ask(Content("fail", files=[NOTE]))
    await agent.ask("make a")
    expected = [("note.txt", 54000, b"hello"), ("make a", 0, b"")]
    assert (await agent.ask("list", delegator="Boss")).content.text == str(expected)
    assert (await agent.ask("make b")).content.text == str([*expected, ("make b", 0, b"")])
    assert (await agent.ask("list", user="bob")).content.text == "[]"
    assert (await agent.ask("list", context="other")).content.text == "[]"
    await agent.service.erase(request("").conversation)
    assert (await agent.ask("list")).content.text == "[]"


async def test_a_url_is_listed_and_never_fetched():
    async def read(_):
        [file] = await chat_files()
        assert (file.size, file.uri) == (None, "https://example.org/a")
        await file.read()

    agent = await Deployment.of(chain(read))
    reply = await agent.ask(Content("go", files=[File("a", uri="https://example.org/a")]))
    assert "'a' is only an address" in reply.content.text


async def test_files_in_sams_store_keep_their_names_and_their_owner(tmp_path):
    store = make_artifacts(FileSettings(directory=tmp_path), "ns")
    given = ["北京.csv", "上海.csv", "a b.csv", "a_b.csv"]

    class Storing(Listener):
        async def prepare(self, outcome):
            return await Attachments(store, request("", route={"sam2": False})).pack(outcome)

    def work(state):
        for name in given if state["messages"][-1].text == "make" else ():
            send_file(name, name[0])

    agent = await Deployment.of(chain(work, listing), artifacts=store)
    assert len(set(names(await agent.ask("make", Storing())))) == 4
    own, others = [await store.write(NOTE, user, "chat") for user in ("ada", "bob")]
    await store.write(replace(NOTE, name="named.txt"), "ada", "chat")
    named = {"invoked_with_artifacts": [{"filename": "named.txt"}, {"filename": "gone.txt"}]}
    reply = await agent.ask(Content("list", files=[own, others, own]), metadata=named)
    sent = [(n, len(n[0].encode()), n[0].encode()) for n in (*given[:3], "a_b-4.csv")]
    uploads = [(name, 54000, b"hello") for name in ("note.txt", "named.txt")]
    assert reply.content.text == str(sent + uploads)


@pytest.mark.parametrize("saver", [None, OwnSaver])
@pytest.mark.parametrize("is_nested", [False, True])
async def test_a_crash_neither_loses_nor_repeats_a_file(storage, saver, is_nested):
    stalled = asyncio.Event()

    async def stall(_):
        send_file(f"stall-{'again' if stalled.is_set() else 'first'}", b"")
        if not stalled.is_set():
            stalled.set()
            await asyncio.Future()
        return say("done")

    builder = chain(sends("b"), sends("a"), stall)
    builder = chain(("inner", builder.compile())) if is_nested else builder
    graph = builder.compile(checkpointer=saver and saver())
    old, new = [await Deployment.of(graph, storage) for _ in range(2)]
    old.send(sent := request("go"))
    await stalled.wait()
    await old.engine.drain(0)
    assert names(await new.ask(sent)) == ["b", "a", "stall-again"]


def reviews(_):
    for version in (1, 2):
        send_file("draft.txt", f"{version} {uuid.uuid4()}")
        send_file(f"{uuid.uuid4()}.png", f"chart {version}")
        interrupt(f"Is version {version} right?")
    send_file("draft.txt", "final")
    return say("done")


@pytest.mark.parametrize("is_nested", [False, True])
async def test_each_file_goes_with_the_first_reply_after_it(storage, is_nested):
    graph = chain(sends("first"), reviews).compile()
    agent = await Deployment.of(chain(("inner", graph)) if is_nested else graph, storage)
    for _ in range(2):
        replies = [await agent.ask(said) for said in ("go", "yes", "yes")]
        assert [len(names(reply)) for reply in replies] == [3, 2, 1]
        assert [reply.content.files[-1].content for reply in replies] == [
            *(b"chart 1", b"chart 2", b"final")
        ]


async def test_a_node_that_waits_for_a_subgraphs_breakpoint_sends_once():
    inner = chain(sends("b"), ("pay", lambda _: say("paid"))).compile(interrupt_before=["pay"])

    def outer(state):
        send_file("a", uuid.uuid4().hex)
        return inner.invoke(state)

    agent = await Deployment.of(chain(outer))
    assert [sorted(names(await agent.ask(said))) for said in ("go", "yes")] == [["a", "b"], []]


async def test_parallel_steps_can_send_files_of_one_name():
    builder = StateGraph(MessagesState)
    for node in "ab":
        builder.add_node(node, sends("chart.png")[1]).add_edge(START, node)
    reply = await (await Deployment.of(builder)).ask("go")
    assert names(reply) == ["chart.png", "chart.png"]


async def test_a_step_that_hands_over_to_its_parent_keeps_its_file():
    def leave(_):
        send_file("a", b"")
        return Command(graph=Command.PARENT, goto="end")

    graph = chain(("inner", chain(leave).compile())).add_node("end", lambda _: say("done"))
    assert names(await (await Deployment.of(graph)).ask("go")) == ["a"]


async def test_the_functional_api_sends_once():
    @task
    def draw():
        send_file("a", uuid.uuid4().hex)

    @entrypoint()
    def graph(text: str):
        draw().result()
        send_file("b", uuid.uuid4().hex)
        interrupt("Go on?")
        send_file("c", b"")
        return "done"

    agent = await Deployment.of(graph)
    assert [names(await agent.ask(said)) for said in ("go", "yes")] == [["a", "b"], ["c"]]


@pytest.mark.newer_langgraph
async def test_a_retry_replaces_the_files_of_the_try_before():
    tries = []

    def flaky(_):
        tries.append(send_file(f"try{len(tries)}", b""))
        if len(tries) < 3:
            raise ConnectionError
        return say("done")

    policy = RetryPolicy(initial_interval=0, jitter=False)
    graph = StateGraph(MessagesState).add_node(flaky, retry_policy=policy).add_edge(START, "flaky")
    assert names(await (await Deployment.of(graph)).ask("go")) == ["try2"]


async def test_a_failed_turn_sends_nothing_then_or_later():
    def work(state):
        if state["messages"][-1].text == "fail":
            send_file("a", b"")
            send_file("b", 7)
        return say("fine")

    agent = await Deployment.of(chain(work))
    failed = await agent.ask("fail")
    assert "as bytes or text, not as int" in failed.content.text and not failed.content.files
    assert names(await agent.ask("go")) == []


async def test_outside_a_task_both_say_where_they_work():
    with pytest.raises(RuntimeError, match=r"send_file\(\) works only inside a node or tool"):
        send_file("a", b"")
    with pytest.raises(RuntimeError, match=r"chat_files\(\) works only inside a node or tool"):
        await chat_files()


def test_a_graph_that_something_else_runs_gets_plain_values():
    program = """
import asyncio
from langgraph.func import entrypoint
from solace_agent_mesh_langgraph import chat_files, current_task, send_file

@entrypoint()
async def graph(text):
    send_file("a.txt", text)
    task = current_task()
    return task.context_id, task.user_id, task.files, await chat_files()

print(asyncio.run(graph.ainvoke("hi", {"configurable": {"thread_id": "7"}})))
"""
    done = run_python(["-c", program])
    assert done.stdout == "('7', 'anonymous', [], [])\n"
    assert "'a.txt' is not sent" in done.stderr


async def test_a_thread_that_has_lost_its_task_loses_no_file_in_silence():
    def work(state):
        with ThreadPoolExecutor() as pool:
            pool.submit(RunnableLambda(lambda name: send_file(name, "")).invoke, "a").result()

    agent = await Deployment.of(chain(work))
    assert "pass the task on" in (await agent.ask("go")).content.text
