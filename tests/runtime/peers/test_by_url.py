"""Calls to a stock A2A server, from graphs that run outside our runtime."""

import asyncio
import json
from contextlib import ExitStack

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

from solace_agent_mesh_langgraph import agent_tools, ask_agent, handoff
from solace_agent_mesh_langgraph.peers import File, PeerError
from solace_agent_mesh_langgraph.protocol.decoder import RemoteTask
from tests.runtime.peers.stock import StockAgent
from tests.support.broker import free_port
from tests.support.exchange import until
from tests.support.http import HttpAgent
from tests.support.python import run_python

KINDS = {
    "1.0": {},
    "0.3": {"version": "0.3"},
    "1.0 polled": {"streaming": False},
    "0.3 polled": {"version": "0.3", "streaming": False},
    "REST": {"binding": "HTTP+JSON"},
    "0.3 REST": {"binding": "HTTP+JSON", "version": "0.3"},
}


@pytest.fixture(scope="module")
def stocks():
    with ExitStack() as stack:
        yield {kind: stack.enter_context(StockAgent(**options)) for kind, options in KINDS.items()}


@pytest.fixture(params=KINDS)
def any_stock(request, stocks):
    return stocks[request.param].reset()


@pytest.fixture
def stock(stocks):
    return stocks["1.0"].reset()


class State(MessagesState):
    reply: dict


def graph_of(node, thread="chat"):
    graph = StateGraph(State).add_node("node", node).add_edge(START, "node")
    return graph.compile(InMemorySaver()).with_config(configurable={"thread_id": thread})


@pytest.fixture(params=["invoke", "ainvoke"])
def run(request):
    async def run(graph, given):
        given = {"messages": [("user", given)]} if isinstance(given, str) else given
        if request.param == "invoke":
            return await asyncio.to_thread(graph.invoke, given)
        return await graph.ainvoke(given)

    return run


async def test_text_data_and_files_go_both_ways(any_stock):
    files = [File("a.bin", "image/png", b"\0\xff"), File("b.txt", "text/plain", uri="urn:b")]
    reply = await ask_agent(any_stock.url, "hello", data={"n": 42}, files=files)

    assert (reply.state, reply.text) == ("completed", "heard hello")
    assert (reply.data, reply.files) == ([{"n": 42}], files)
    assert repr(reply.data) == "[{'n': 42}]"
    assert '{"n": 42}' in json.dumps(any_stock.posts[0][1])


async def test_numbers_keep_their_type_and_digits_where_the_peer_does():
    data = {"id": 2**63 - 1, "price": 2.0, "counts": [1, 0.5]}
    with HttpAgent() as peer:
        seen = await ask_agent(peer.url, "inspect", data=data)

    assert repr(json.loads(seen.text)["data"]) == repr([data])
    task = RemoteTask()
    task.update({"message": {"parts": [{"data": data}]}})
    assert repr(task.answer().data) == repr([data])


async def test_a_question_that_has_only_data_is_shown(any_stock):
    state = await graph_of(handoff(any_stock.url)).ainvoke({"messages": [("user", "form")]})

    assert state["__interrupt__"][0].value.endswith('asks: {\n  "seats": 2\n}')


async def test_an_answer_in_status_updates_is_put_together(any_stock):
    answers = {
        "It is 5 euros.": ["It", " is", " 5", " euros."],
        "五欧元。": ["五", "欧", "元。"],
        "It is 6 euros.": ["It ", "It is 6", "It is 6 euros."],
        "It is 7 euros.": ["Looking up the rate", "It is 7 euros."],
    }
    for answer, pieces in answers.items():
        assert (await ask_agent(any_stock.url, json.dumps(pieces))).text == answer


async def test_each_ending_is_reported_as_it_is(any_stock):
    failed, bare, asked = [await ask_agent(any_stock.url, t) for t in ("fail", "bare", "ask")]
    answered = await ask_agent(any_stock.url, "yes", answering=asked)

    assert (failed.state, failed.text) == ("failed", "out of cheese")
    assert (bare.state, bare.text) == ("completed", "only a message")
    assert (asked.state, asked.text) == ("input-required", "Sure about ask?")
    assert (answered.text, answered.task_id) == ("resumed with yes", asked.task_id)


async def test_a_timeout_names_the_agent_and_cancels_its_task(stocks):
    async def time_out(stock):
        with pytest.raises(PeerError, match=f"{stock.url} did not answer within 2 seconds"):
            await ask_agent(stock.url, "sleep 60", timeout=2)
        await until(lambda: stock.executor.canceled)

    for each in stocks.values():
        await ask_agent(each.reset().url, "warm up")
    await asyncio.gather(*map(time_out, stocks.values()))


async def test_the_version_is_the_one_on_the_card(stocks):
    old = stocks["0.3"].reset()
    await ask_agent(f"{old.url}/.well-known/agent-card.json", "hello")

    assert [body["method"] for _, body in old.posts] == ["message/stream"]


async def test_a_url_with_a_path_finds_its_card_at_the_origin(any_stock):
    assert (await ask_agent(f"{any_stock.url}/rpc", "hello")).text == "heard hello"


@pytest.mark.parametrize("path", ["/rp", "/rpc/other", "/rpc.json"])
async def test_the_origins_card_does_not_lead_to_another_agent(stock, path):
    with pytest.raises(PeerError, match="has no agent card"):
        await ask_agent(stock.url + path, "hello")
    assert not stock.posts


async def test_passing_faults_are_retried_under_one_message_id(stock):
    stock.faults += [503, 429]
    reply = await ask_agent(stock.url, "hello", token="secret\n", headers={"X-Team": "red"})

    assert reply.text == "heard hello"
    assert len(stock.posts) == 3
    assert len({body["params"]["message"]["messageId"] for _, body in stock.posts}) == 1
    assert {(h["authorization"], h["x-team"]) for h, _ in stock.posts} == {("Bearer secret", "red")}


async def test_a_cut_stream_is_followed_up_and_not_sent_again(stock):
    stock.cut_next_stream = True
    reply = await ask_agent(stock.url, "sleep 0.3")

    assert reply.text == "heard sleep 0.3"
    assert len(stock.executor.heard) == 1
    assert stock.posts[-1][1]["method"] == "GetTask"


async def test_a_refusal_is_not_retried_and_shows_no_secret(stock):
    stock.faults += [401]
    with pytest.raises(PeerError) as caught:
        await ask_agent(stock.url.replace("//", "//me:secret@") + "?key=secret", "hello")

    assert str(caught.value).startswith(f"{stock.url} answered HTTP 401")
    assert "secret" not in str(caught.value)
    assert len(stock.posts) == 1


async def test_mistakes_are_explained(stock):
    mistakes = {
        "cannot be reached": {"agent": f"http://127.0.0.1:{free_port()}", "retries": 1},
        "has no agent card": {"agent": f"{stock.url}/wrong"},
        "is not a valid URL": {"agent": "http://127.0.0.1:port"},
        "character that HTTP does not allow": {"agent": stock.url, "token": "a\r\nb"},
        "give the agent's URL": {"agent": "Weather"},
    }
    for message, arguments in mistakes.items():
        with pytest.raises(PeerError, match=message):
            await ask_agent(text="hello", **arguments)


async def test_each_thread_has_one_remote_conversation(stock, run):
    one, other = graph_of(handoff(stock.url)), graph_of(handoff(stock.url), "other")
    one_off = graph_of(handoff(stock.url, remember=False))
    for graph in (one, one, other, one_off, one_off):
        state = await run(graph, "hello")

    contexts = [message.context_id for message in stock.executor.heard]
    assert state["messages"][-1].text == "heard hello"
    assert contexts[0] == contexts[1]
    assert len(set(contexts)) == 4


async def test_a_question_becomes_an_interrupt_and_nothing_is_sent_twice(stock, run):
    graph = graph_of(handoff(stock.url))
    first = await run(graph, "ask")
    second = await run(graph, Command(resume="ask again"))
    done = await run(graph, Command(resume="yes"))

    assert {each.value for each in first["__interrupt__"]} == {f"{stock.url} asks: Sure about ask?"}
    assert second["__interrupt__"][0].value.endswith("Sure about ask again?")
    assert done["messages"][-1].text == "resumed with yes"
    assert [m.parts[0].text for m in stock.executor.heard] == ["ask", "ask again", "yes"]


async def test_a_nodes_own_deadline_cancels_the_remote_task(stock):
    async def impatient(state):
        call = asyncio.create_task(ask_agent(stock.url, "sleep 60", ask_user=True))
        await until(lambda: stock.posts[1:] or call.done())
        call.cancel()
        await until(lambda: stock.executor.canceled)

    stock.cut_next_stream = True  # so that a second request shows that the task's id is known
    await graph_of(impatient).ainvoke({"messages": []})

    assert len(stock.executor.canceled) == 1


async def test_a_failure_lands_in_the_state_or_else_is_raised(stock, run):
    routed = await run(graph_of(handoff(stock.url, reply_key="reply")), "fail")
    absent = await run(graph_of(handoff(f"{stock.url}/wrong", reply_key="reply")), "hello")

    assert (routed["reply"]["state"], routed["reply"]["text"]) == ("failed", "out of cheese")
    assert absent["reply"]["state"] == "failed"
    assert len(routed["messages"]) == 1
    with pytest.raises(PeerError, match="ended as failed: out of cheese"):
        await run(graph_of(handoff(stock.url)), "fail")


async def test_a_model_can_call_many_at_once_and_reads_a_failure(stock, run):
    [tool] = agent_tools({stock.url: "Knows cheese."}, remember=False)
    tasks = ["fail", *map(str, range(12))]
    calls = [{"name": tool.name, "args": {"task": task}, "id": task} for task in tasks]
    state = await run(graph_of(ToolNode([tool])), {"messages": [AIMessage("", tool_calls=calls)]})

    assert (tool.description, set(tool.args)) == ("Knows cheese.", {"task", "files"})
    failed, *answered = state["messages"][1:]
    assert (failed.status, failed.text) == ("error", f"{stock.url} ended as failed: out of cheese")
    assert [message.text for message in answered] == [f"heard {task}" for task in tasks[1:]]


async def test_calls_side_by_side_have_contexts_of_their_own_and_keep_them(stock):
    [tool] = agent_tools(stock.url)
    calls = [{"name": tool.name, "args": {"task": t}, "id": t} for t in ("ask A", "ask B")]

    async def both(state):
        await asyncio.gather(*(ask_agent(stock.url, f"sleep 0.{n}") for n in (2, 3)))

    graph = graph_of(ToolNode([tool]))
    state = await graph.ainvoke({"messages": [AIMessage("", tool_calls=calls)]})
    for _ in calls:
        state = await graph.ainvoke(Command(resume={state["__interrupt__"][0].id: "yes"}))
    await graph_of(both).ainvoke({"messages": []})

    contexts = [message.context_id for message in stock.executor.heard]
    asked, answered, gathered = (set(contexts[n : n + 2]) for n in (0, 2, 4))
    assert (len(contexts), len(asked), len(gathered)) == (6, 2, 2)
    assert answered == asked
    assert len(asked & gathered) == 1  # the remembered one


async def test_a_call_that_runs_again_alone_stays_one_off(stock):
    async def first(state):
        await ask_agent(stock.url, "sleep 0.5")

    async def second(state):
        await until(lambda: stock.posts)
        await ask_agent(stock.url, "hello")
        interrupt("Go on?")

    builder = StateGraph(State).add_node(first).add_node(second)
    graph = builder.add_edge(START, "first").add_edge(START, "second").compile(InMemorySaver())
    for given in ({"messages": []}, Command(resume="yes")):
        await graph.ainvoke(given, {"configurable": {"thread_id": "chat"}})

    remembered, beside, again = (message.context_id for message in stock.executor.heard)
    assert remembered not in (beside, again)


async def test_a_list_is_not_taken_for_a_string_nor_a_string_for_a_list():
    tools = agent_tools(["HR", "Billing"], "Weather")

    assert [tool.name for tool in tools] == ["peer_HR", "peer_Billing", "peer_Weather"]
    for name in ("data", "files"):
        with pytest.raises(TypeError, match=f"{name} takes"):
            await ask_agent("Weather", **{name: "abc"})


def test_neither_client_loads_until_it_is_used():
    code = (
        "import sys, solace_agent_mesh_langgraph.peers; print({'a2a', 'solace'} & {*sys.modules})"
    )
    assert run_python(["-c", code], fresh=True).stdout == "set()\n"
