import asyncio
import json

import pytest

from tests.support.mesh import new_id


async def test_a_conversation_is_remembered_by_its_context(caller):
    first = await caller.ask("one")
    await caller.ask("elsewhere")
    again = await caller.ask("history", context=first.context_id)
    assert json.loads(again.text) == ["one", "echo: one"]


@pytest.mark.parametrize("odd", ["web-session-abc", "a/b%2F'; --", "é\u0000\n世", "x" * 220])
async def test_the_context_id_is_the_graphs_thread_id(caller, odd):
    context = odd + new_id()
    assert json.loads((await caller.ask("inspect", context=context)).text)["thread"] == context
    assert json.loads((await caller.ask("history", context=context)).text)[0] == "inspect"


async def test_turns_run_one_at_a_time_in_order(caller):
    first = await (await caller.send("sleep 0.3")).reached("sleeping")
    later = [await caller.send(f"n{n}", context=first.context_id) for n in range(5)]
    await asyncio.gather(*(each.ended() for each in later))
    history = json.loads((await caller.ask("history", context=first.context_id)).text)
    assert history == [
        "sleep 0.3",
        "awake",
        *(t for n in range(5) for t in (f"n{n}", f"echo: n{n}")),
    ]


async def test_conversations_run_in_parallel_even_in_sync_nodes(caller):
    running = [await caller.send("block 20") for _ in range(12)]
    for each in running:
        await each.reached("sleeping")
    assert not any(each.replies for each in running)
    for each in running:
        await caller.cancel(each.task_id)


async def test_data_and_files_reach_the_graph_exactly(caller):
    data = {"big": 9007199254740993, "whole": 42, "half": 0.5, "none": None, "nul": "a\u0000b"}
    files = [
        ("notes.txt", "text/plain", "\ufeffcafé".encode()),
        ("dot.png", "image/png", b"\x89PNG"),
        ("far.pdf", "application/pdf", "https://files.invalid/far.pdf"),
    ]
    seen = json.loads((await caller.ask("inspect", data=data, files=files)).text)
    assert json.dumps(seen["data"], sort_keys=True) == json.dumps([data], sort_keys=True)
    _, as_text, notes, image, far = seen["content"]
    assert json.loads(as_text["text"]) == data
    assert notes["text"] == '\n\n<file name="notes.txt">\ncafé\n</file>'
    assert (image["type"], image["base64"], image["mime_type"]) == (
        "image",
        "iVBORw==",
        "image/png",
    )
    assert far["url"] == "https://files.invalid/far.pdf"
    assert seen["files"][1]["content"] == b"\x89PNG".hex()


async def test_a_file_in_the_answer_reaches_the_caller_once(caller):
    asked = await caller.ask("file")
    assert asked.text == "Here."
    assert asked.files == [{"name": "out.csv", "mimeType": "text/csv", "bytes": "YSxiCg=="}]


async def test_a_structured_graph_takes_and_gives_data(connect):
    caller = await connect("structured.py:graph")
    order = {"item": "pen", "quantity": 2}
    assert (await caller.ask(data=order)).data == [{"total": 6}]
    from_text = await caller.ask(json.dumps(order))
    assert from_text.data == [{"total": 6}] and '"total": 6' in from_text.text
    for bad, named in [({"item": "pen"}, "quantity"), (order | {"item": 3}, "item")]:
        refused = await caller.ask(data=bad)
        assert refused.state == "failed" and f"{named}:" in refused.text
    assert "item, quantity" in (await caller.ask("two pens")).text


async def test_mappers_shape_the_input_and_the_answer(connect):
    caller = await connect(
        "structured.py:graph",
        AGENT_INPUT_MAPPER="structured.py:to_input",
        AGENT_OUTPUT_MAPPER="structured.py:to_answer",
    )
    assert (await caller.ask("2 pens")).text == "That is 8."
