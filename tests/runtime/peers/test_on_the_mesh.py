"""A served graph that calls other agents."""

import asyncio
import json
import signal
from functools import partial
from pathlib import Path

import pytest
from langchain_core.runnables import RunnableLambda

from solace_agent_mesh_langgraph import ask_agent
from tests.runtime.peers.stock import StockAgent
from tests.support import ROOT
from tests.support.broker import BrokerProcess, free_port
from tests.support.exchange import until
from tests.support.fixtures import Site
from tests.support.mesh import new_id

CALLER = Path(__file__).parent / "agents"
EXAMPLES = ROOT / "examples"
QUICK = {"SAM_DISCOVERY_INTERVAL_SECONDS": 0.1}
# An agent that misses a card waits for one round of cards. Ours come ten times a second.
SHORT_ROUND = "mesh.client.USUAL_ROUND_SECONDS", 1
EARLY_LENDING = "peers.exchange.LEND_SLOT_AFTER_SECONDS", 0.05


def run_with(directory, constant, value):
    """The options that start an agent with one of the runtime's waits shortened."""
    module, _, name = f"solace_agent_mesh_langgraph.{constant}".rpartition(".")
    code = f"import {module} as m; assert m.{name}; m.{name} = {value}"
    code += "; from solace_agent_mesh_langgraph.cli import main; main()"
    return {"directory": directory, "command": ["-c", code, "run", directory]}


@pytest.fixture(scope="module")
def served(broker_url, tmp_path_factory):
    """Caller runs one task at a time, so any call that kept its slot would deadlock."""
    settings = QUICK | {"SAM_ARTIFACT_DIR": tmp_path_factory.mktemp("store")}
    with Site(broker_url) as site:
        site.start(**settings)
        site.start(
            None,
            **run_with(CALLER, *EARLY_LENDING),
            SAM_MAX_CONCURRENT_REQUESTS=1,
            SAM_PEER_ALLOW_LIST="Test*, Caller",
            **settings,
        )
        yield site


@pytest.fixture
async def caller(served):
    async with served.caller("Caller") as caller:
        yield caller


def order(text, node="call", agent="Tester", **more):
    return f"{node} {json.dumps({'agent': agent, 'text': text, **more})}"


async def reply_to(caller, text, **options):
    exchange = await caller.ask(text, **options)
    assert exchange.state == "completed", exchange.text
    return json.loads(exchange.text)


async def overhear(caller, topic):
    heard = []
    await caller.connection.subscribe([f"{caller.base}/agent/{topic}"], heard.append)
    return heard


@pytest.mark.parametrize("node", ["call", "sync"])
async def test_the_remote_conversation_goes_on_unless_the_call_is_one_off(caller, node):
    chat = new_id()
    first = await reply_to(caller, order("hello", node), context=chat)
    one_off = await reply_to(caller, order("history", node, remember=False), context=chat)
    other_user = await reply_to(caller, order("history", node), context=chat, user="bob")
    later = await reply_to(caller, order("history", node), context=chat)

    assert (first["state"], first["text"]) == ("completed", "echo: hello")
    assert json.loads(later["text"]) == ["hello", "echo: hello"]
    assert one_off["text"] == other_user["text"] == "[]"


@pytest.mark.parametrize("sam2", [False, True])
async def test_the_user_trace_and_depth_are_passed_on(caller, sam2):
    requests, form = await overhear(caller, "request/Tester"), json.dumps if sam2 else dict
    passed = {"a2aUserConfig": form({"user_profile": {"id": "ada"}}), "authToken": "signed"}
    passed |= {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"} | ({"traceId": "t"} if sam2 else {})
    own = {"callDepth": "3", "gatewayCapabilities": form({"interactive_user_input": True})}
    exchange = await caller.ask(order("hello"), properties=passed | own)

    [request] = await until(lambda: requests)
    expected = passed | {
        "userId": "ada",
        "callDepth": "4" if sam2 else 4,
        "delegating_agent_name": "Caller",
        "gatewayCapabilities": form({"interactive_user_input": False}),
    }
    assert {name: request.properties[name] for name in expected} == expected
    metadata = json.loads(request.payload)["params"]["message"]["metadata"]
    decision, start, result = exchange.signals
    call = decision["data"]["content"]["parts"][0]["function_call"]
    assert (metadata["parentTaskId"], call["name"]) == (exchange.task_id, "peer_Tester")
    assert {call["id"], start["function_call_id"], result["function_call_id"]} == {
        metadata["function_call_id"]
    }


async def test_data_and_files_go_both_ways(caller):
    data, file = {"n": 9007199254740993}, ("a.bin", "image/png", b"\0\xff")
    seen = json.loads((await reply_to(caller, order("inspect", data=data), files=[file]))["text"])
    [returned] = (await reply_to(caller, order("file")))["files"]

    assert (seen["data"], seen["files"][0]["content"]) == ([data], "00ff")
    assert (returned["name"], returned["content"]) == ("out.csv", "a,b\n")


async def test_a_handoff_passes_the_message_as_it_came_and_the_answer_back(caller):
    inspected = await reply_to(caller, "inspect", data={"n": 1}, files=[("a", "text/plain", b"a")])
    filed, failed = await caller.ask("file"), await caller.ask("fail")

    assert (inspected["text"], inspected["data"]) == ("inspect", [{"n": 1}])
    assert [file["name"] for file in inspected["files"]] == ["a"]
    assert "".join(filed.deltas) == filed.text == "Here."
    assert f"/{filed.context_id}/out.csv" in filed.files[0]["uri"]
    assert failed.state == "failed"
    assert "Tester ended as failed" in failed.text


@pytest.mark.parametrize(
    "opening",
    ["twice", order("twice", "sync", ask_user=True), order("twice", ask_user=True, remember=False)],
)
async def test_questions_reach_the_user_and_nothing_is_sent_twice(caller, opening):
    requests, chat = await overhear(caller, "request/Tester"), new_id()
    first, second, done = [await caller.ask(text, context=chat) for text in (opening, "a", "b")]

    assert (first.state, first.text) == ("input-required", "Tester asks: First?")
    assert second.text.startswith("Tester asks: Second?")
    assert done.state == "completed"
    assert "a then b" in done.text
    sent = [json.loads(each.payload)["params"]["message"]["parts"][0]["text"] for each in requests]
    assert sent == ["twice", "a", "b"]


@pytest.mark.parametrize("remember", [True, False])
async def test_an_answer_goes_to_the_call_that_asked(caller, remember):
    calls = [
        {"agent": "Tester", "text": text, "ask_user": True, "remember": remember}
        for text in ("ask", "choose")
    ]
    chat = new_id()
    exchange = await caller.ask(f"together {json.dumps(calls)}", context=chat)
    for _ in calls:
        assert exchange.state == "input-required"
        exchange = await caller.ask("Lyon" if "city" in exchange.text else "large", context=chat)

    assert [reply["text"] for reply in json.loads(exchange.text)] == ['got "Lyon"', "large"]


async def test_a_models_second_call_is_no_answer_to_its_first(caller):
    calls = [("peer_Tester", {"task": task}) for task in ("ask", "hello")]
    asked = await caller.ask(f"tools {json.dumps(calls)}")
    results = await reply_to(caller, "Lyon", context=asked.context_id)

    assert [text for _, text in results] == ['got "Lyon"', "echo: hello"]


def own_call(task, **more):
    return f"own_tools {json.dumps([('peer_Tester', {'task': task, **more})])}"


async def test_our_own_model_approves_only_after_our_user_has_spoken(caller):
    chat = new_id()
    *_, (_, refused) = await reply_to(caller, f"{own_call('confirm')} and insist", context=chat)
    *_, (_, done) = await reply_to(caller, own_call("yes"), context=chat)

    assert (refused.startswith("Only the user can approve"), done) == (True, "done")


async def test_our_own_model_answers_a_plain_question(caller):
    chat = new_id()
    await caller.ask(own_call("ask"), context=chat)
    *_, (_, done) = await reply_to(caller, own_call("Lyon", is_answer=True), context=chat)

    assert done == 'got "Lyon"'


async def test_a_calling_model_cannot_approve_through_an_agent_in_between(caller):
    chat, parent = new_id(), new_id()

    async def delegate(text, parent):
        return await (await caller.delegate(text, context=chat, parent=parent)).ended()

    await delegate(order("confirm", ask_user=True), parent)
    assert "Only the user can approve" in (await delegate("yes", parent)).text
    assert json.loads((await delegate("yes", new_id())).text)["text"] == "done"


async def test_a_new_request_closes_the_open_question(caller):
    chat = new_id()
    asked, fresh, history = [
        await reply_to(caller, order(text), context=chat) for text in ("confirm", "yes", "history")
    ]

    assert (asked["state"], fresh["text"]) == ("input-required", "echo: yes")
    assert json.loads(history["text"]) == ["confirm", "yes", "echo: yes"]


async def test_a_late_answer_settles_no_other_question(caller):
    second, late, answered = await reply_to(caller, 'mix_up "Tester"')

    assert (second["text"], late["state"]) == ("Which city?", "rejected")
    assert answered["text"] == 'got "Lyon"'


async def test_a_questions_files_are_named_and_come_with_the_reply(caller):
    asked = await caller.ask(order("draft", agent="Caller", ask_user=True))
    reply = await reply_to(caller, "yes", context=asked.context_id)

    assert asked.text.endswith("not shown here: draft.txt")
    assert reply["text"] == "sent: yes"
    assert [(f["name"], f["content"]) for f in reply["files"]] == [("draft.txt", "Dear Bob")]


@pytest.mark.parametrize("files", ["content", "reference"])
async def test_files_are_passed_on_now_later_and_with_an_answer(site, tmp_path, files):
    site.start("files.py:graph", directory=CALLER, AGENT_FILES=files, SAM_ARTIFACT_DIR=tmp_path)
    note, got = [("a.txt", "text/plain", "né".encode("utf-16"))], "né".encode("utf-16")
    async with site.caller("Caller") as caller:
        first = await caller.ask("list", files=note)
        by_tool = await caller.ask("use", context=first.context_id)
        approved = await caller.ask(
            "yes", context=(await caller.ask("approve", files=note)).context_id
        )
        answered = await caller.ask(
            "here", files=note, context=(await caller.ask("ask")).context_id
        )

    assert [each.text for each in (first, by_tool, approved, answered)] == [
        str([("a.txt", got)])
    ] * 4


async def test_a_late_import_withdraws_too_and_a_self_call_in_a_drain_fails_at_once(site):
    lazy = site.start("lazy.py:graph", **run_with(CALLER, *SHORT_ROUND))
    with StockAgent() as stock:
        async with site.caller("Caller") as caller:
            await caller.cancel((await caller.ask(f"{stock.url} ask")).task_id)
            await until(lambda: stock.executor.canceled)
            exchange = await (await caller.send(f"{stock.url} sleep 1")).reached("thinking...")
            lazy.signal(signal.SIGTERM)

            assert "Caller was not called: it is shutting down" in (await exchange.ended()).text


async def test_a_question_that_was_withdrawn_does_not_swallow_the_next_message(caller):
    replies = await overhear(caller, "response/Caller/>")
    asked = await caller.ask("ask")
    await caller.cancel(asked.task_id)
    await until(lambda: any(b'"canceled"' in each.payload for each in replies))

    assert (await caller.ask("hello", context=asked.context_id)).text == "echo: hello"


@pytest.mark.parametrize(
    "opening",
    ["sleep 60", order("sleep 60"), order("sleep 60", "sync"), order("sleep 60", timeout=2)],
)
async def test_a_cancel_or_a_timeout_is_passed_on(caller, opening):
    replies = await overhear(caller, "response/Caller/>")
    exchange = await (await caller.send(opening)).reached("sleeping")
    if "timeout" in opening:
        assert "Tester did not answer within 2 seconds" in (await exchange.ended()).text
    else:
        await caller.cancel(exchange.task_id)
        assert (await exchange.ended()).state == "canceled"

    await until(lambda: replies)
    assert json.loads(replies[0].payload)["result"]["status"]["state"] == "canceled"


@pytest.mark.parametrize("node", ["countdown", "sync_countdown"])
async def test_calls_to_itself_do_not_deadlock_at_the_limit(caller, node):
    exchanges = await asyncio.gather(*(caller.ask(f"{node} 2") for _ in range(3)))

    assert [exchange.text for exchange in exchanges] == ["2 1 0 liftoff"] * 3


async def test_a_cycle_ends_at_the_depth_limit(caller):
    exchange = await caller.ask("countdown 50", properties={"callDepth": 8})

    assert exchange.text.startswith("50 49 The agent failed. Caller was not called")


async def test_an_agent_off_the_allow_list_is_not_called(caller):
    exchange = await caller.ask(order("hello", agent="Payroll"))

    assert exchange.state == "failed"
    assert "Payroll was not called: it is not in SAM_PEER_ALLOW_LIST" in exchange.text


async def test_a_model_finds_agents_and_can_call_no_url(caller):
    requests = await overhear(caller, "request/Tester")
    with StockAgent() as stock:
        calls = [
            ("list_agents", {}),
            ("ask_agent", {"agent": "Tester", "task": "one"}),
            ("peer_Tester", {"task": "two"}),
            ("ask_agent", {"agent": stock.url, "task": "three"}),
        ]
        listed, *answers, refused = await reply_to(caller, f"tools {json.dumps(calls)}")

    assert [card["name"] for card in json.loads(listed[1])] == ["Tester"]
    assert answers == [["success", "echo: one"], ["success", "echo: two"]]
    assert (refused[0], stock.posts) == ("error", [])
    assert any(b'"function_call_id":"call-peer_Tester-2"' in each.payload for each in requests)


async def test_a_served_graph_calls_a_stock_server_and_cancels_there(caller):
    with StockAgent() as stock:
        reply = await reply_to(caller, order("hello", "sync", stock.url))
        exchange = await caller.send(order("sleep 60", agent=stock.url))
        await exchange.reached("thinking...")
        await caller.cancel(exchange.task_id)
        await until(lambda: stock.executor.canceled)
        paused = await caller.ask(order("ask", agent=stock.url, ask_user=True))
        await caller.cancel(paused.task_id)
        await until(lambda: len(stock.executor.canceled) == 2)

    assert reply["text"] == "heard hello"


async def test_our_own_runtime_is_called_over_http(site):
    port = free_port()
    tester = site.process(
        SAM_TRANSPORTS="http",
        SAM_HTTP_PORT=port,
        SAM_HTTP_TOKEN="secret",
        SAM_PUBLIC_URL="http://127.0.0.1:1/agents/tester/",  # a proxy's, which we go round
    )
    tester.ready = "speaks A2A"
    ask = partial(ask_agent, f"http://127.0.0.1:{port}", token="secret")
    with tester:
        spoken, filed, failed, asked = [await ask(t) for t in ("count 12", "file", "fail", "twice")]
        again = await ask("a", answering=asked)
        done = await ask("b", answering=again)
        steps = await ask("steps 0")
        in_one_chat = RunnableLambda(ask).with_config(configurable={"thread_id": "chat"})
        paused, fresh = [await in_one_chat.ainvoke(text) for text in ("confirm", "yes")]

    assert (fresh.context_id, fresh.text) == (paused.context_id, "echo: yes")
    assert (spoken.text, steps.text) == ("012345678901", "second done")
    assert (filed.text, [file.content for file in filed.files]) == ("Here.", [b"a,b\n"])
    assert (failed.state, asked.state, asked.text) == ("failed", "input-required", "First?")
    assert (done.state, done.text) == ("completed", "a then b")


async def test_after_a_crash_the_peer_answers_from_its_record(site, postgres_server, tmp_path):
    site.start(**QUICK, TRACE_FILE=tmp_path / "trace")
    database = postgres_server.new_database()
    for _ in range(2):
        site.start(
            None,
            directory=CALLER,
            SAM_QUEUE_TYPE="shared",
            SAM_DATABASE_URL=database,
            SAM_LEASE_SECONDS=2,
            CRASH_FILE=tmp_path / "crashed",
        )
    async with site.caller("Caller") as caller:
        echoes = await asyncio.gather(*(reply_to(caller, order(f"{n}")) for n in range(6)))
        asked = await caller.ask("twice")
        await caller.ask("a", context=asked.context_id)
        reply = await reply_to(caller, order("steps 0", "crash_once"))
        answered = await caller.ask("b", context=asked.context_id)

    assert [each["text"] for each in echoes] == [f"echo: {n}" for n in range(6)]
    assert (reply["text"], answered.text) == ("first done\n\nsecond done", "a then b")
    assert (tmp_path / "crashed").exists()
    assert (tmp_path / "trace").read_text() == "first\nsecond\n"


async def test_the_supervisor_example():
    # The broker refuses the first message to the calculator, which the supervisor tries again.
    with (
        BrokerProcess(refuse_publish="*/a2a/v1/agent/request/Calculator", refuse_count=1) as broker,
        Site(broker.url) as site,
    ):
        # On a temporary queue it takes its card back as it stops, since no call could wait for it.
        settings = QUICK | {"SAM_QUEUE_TYPE": "temporary"}
        calculator = site.start(None, directory=EXAMPLES / "calculator", **settings)
        site.start(None, directory=EXAMPLES / "approval", **QUICK)
        site.start(None, **run_with(EXAMPLES / "supervisor", *SHORT_ROUND), **QUICK)
        async with site.caller("Supervisor") as caller:

            async def say(text):
                return (await caller.ask(text, context="chat")).text

            assert [await say("rent = 1450"), await say("rent * 12")] == ["rent = 1450", "17400"]
            assert "asks: Approve 250.00 for a monitor?" in await say("250 for a monitor")
            assert (await say("yes")).startswith("Booked 250.00")
            calculator.stop()
            assert await say("1 + 1") == (
                "I could not get that done. There is no agent named 'Calculator' on the mesh."
            )


async def test_deleting_a_chat_deletes_its_copies_at_the_peers(caller):
    context = new_id()
    await reply_to(caller, order("a secret"), context=context)
    copy = await reply_to(caller, order("history"), context=context)
    assert "a secret" in copy["text"]
    caller.agent = "Tester"
    assert (await caller.get(copy["task_id"])).state == "completed"
    await caller.session_event("deleted", session_id=context, user_id="ada")
    while "error" not in (await caller.get(copy["task_id"])).replies[0]:
        await asyncio.sleep(0.05)
    assert await reply_to(caller, "history", context=copy["context_id"]) == []
