"""What is particular to the embedded database: its file, its lock, and what it drops."""

import asyncio
import os
import random
import sqlite3
import subprocess
import tracemalloc
from contextlib import closing
from typing import TypedDict

import psutil
import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import MessagesState
from langgraph.types import Command

from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.settings.storage import StorageSettings
from solace_agent_mesh_langgraph.storage import make_storage
from solace_agent_mesh_langgraph.storage.contract import StorageFull
from solace_agent_mesh_langgraph.storage.sqlite import database
from solace_agent_mesh_langgraph.tasks import Content, File
from tests.runtime.storage.tools import (
    ask,
    chain,
    config,
    invoke,
    note,
    outcome,
    request,
    run_turn,
    saved,
    until,
    write,
)


class Document(TypedDict):
    text: bytes


def rewriting(size):
    return chain(lambda _: {"text": os.urandom(size)}, state=Document)


async def count(store, table):
    return (await store.database.fetch(f"SELECT count(*) FROM {table}"))[0][0]


async def test_a_second_process_waits_for_the_file_and_says_why(open_store, tmp_path, caplog):
    first, message = await open_store(), request()
    await first.claim(message)
    second = make_storage(StorageSettings(), "Agent", "acme", tmp_path / "state")
    opening = asyncio.create_task(second.open())
    await until(lambda: second.is_waiting)
    assert "Another copy of this agent" in caplog.text
    await open_store(agent="agent")  # which is another agent, with a file of its own
    assert not opening.done()
    await first.close()
    await opening
    assert second.secret == first.secret and await second.abandoned(5) == [message]
    await second.close()


@pytest.mark.parametrize("name", ["../up", "a/b", "é" * 300, "a?b#c%00", "."])
async def test_any_name_gives_a_file_in_the_folder_that_others_cannot_read(tmp_path, name):
    folder = tmp_path / "a ?#%41" / "state"
    store = make_storage(StorageSettings(), name, name, folder)
    await store.open()
    await store.close()
    [file] = tmp_path.rglob("*.sqlite")
    assert file.parent == folder and file.stat().st_size
    assert not (file.stat().st_mode | folder.stat().st_mode) & 0o007
    assert (folder / ".gitignore").read_text() == "*\n"


async def test_a_file_that_cannot_be_used_stops_the_start_and_is_left_alone(open_store, tmp_path):
    (tmp_path / "state").touch()
    with pytest.raises(SetupError, match=r"cannot write in .*state.*mount a volume"):
        await open_store()
    (tmp_path / "state").unlink()
    await (await open_store()).close()
    [file] = tmp_path.rglob("*.sqlite")
    with closing(sqlite3.connect(file)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(SetupError, match=r"schema version 99.*Upgrade"):
        await open_store()
    file.write_text(damaged := "not a database" * 100)
    with pytest.raises(SetupError, match=r"is damaged.*backup"):
        await open_store()
    assert file.read_text() == damaged


async def test_a_claim_that_is_given_up_leaves_the_thread_free(open_store):
    store, message = await open_store(), request()
    claiming = asyncio.create_task(store.claim(message))
    await asyncio.sleep(0)
    claiming.cancel()
    await asyncio.wait([claiming])
    assert (await store.claim(message)).turn.attempts == 1


async def test_the_latest_checkpoint_is_the_last_written_whatever_the_clock(open_store):
    store = await open_store()
    earlier = empty_checkpoint()
    lease = await store.claim(request())
    await write(lease)
    await lease.checkpointer.aput(config(lease), earlier, {"step": 1}, {})
    await lease.finish(outcome())
    assert (await saved(store, request())).checkpoint["id"] == earlier["id"]


async def test_superseded_checkpoints_and_finished_subgraph_calls_are_dropped(open_store):
    store, graph = await open_store(), chain(note, chain(ask).compile())
    for _ in range(3):
        await run_turn(store, graph, {"log": []})
        await run_turn(store, graph, Command(resume="yes"))
    latest = await saved(store, request())
    assert [await count(store, table) for table in ("checkpoints", "writes")] == [1, 0]
    assert await count(store, "blobs") == len(latest.checkpoint["channel_values"])


async def test_a_value_that_is_replaced_does_not_pile_up(open_store):
    store = await open_store()
    for _ in range(30):
        state = await run_turn(store, rewriting(200_000), {"text": b""})
    assert (await saved(store, request())).checkpoint["channel_values"]["text"] == state["text"]
    assert await store.stored_bytes() < 1_500_000


async def test_a_running_branch_keeps_the_history_that_it_shares(open_store):
    store = await open_store()
    shared = (await run_turn(store, rewriting(50_000), {"text": b""}))["text"]
    branch = await store.claim(request(branch="b"))
    await invoke(branch, chain(lambda _: None, state=Document), {"text": shared})
    for _ in range(4):
        await run_turn(store, rewriting(50_000), {"text": b""})
    await branch.finish(outcome("input-required"))
    await store.close()
    kept = await saved(await open_store(), request(branch="b"))
    assert kept.checkpoint["channel_values"]["text"] == shared


async def test_bytes_stored_and_written_grow_in_a_straight_line(open_store):
    store, draw, process = await open_store(), random.Random(1), psutil.Process()
    graph = chain(lambda _: {"messages": [("ai", draw.randbytes(1000).hex())]}, state=MessagesState)
    stored, written = [], []
    for _ in range(3):
        before = await store.stored_bytes(), process.io_counters().write_chars
        for _ in range(40):
            await run_turn(store, graph, {"messages": [("user", draw.randbytes(250).hex())]})
        stored.append(await store.stored_bytes() - before[0])
        written.append(process.io_counters().write_chars - before[1])
    assert stored[2] < 1.3 * stored[0] < 40 * 10_000
    assert written[2] < 1.3 * written[0]


async def test_an_upload_is_stored_once(open_store):
    store, file = await open_store(), os.urandom(1_000_000)
    message = request(content=Content(files=[File("scan", content=file)]))
    await run_turn(store, chain(lambda _: {"text": file}, state=Document), {"text": b""}, message)
    await store.close()
    store = await open_store()
    assert (await saved(store, request())).checkpoint["channel_values"]["text"] == file
    assert await store.stored_bytes() < 1_300_000


async def test_other_tasks_write_between_the_pieces_of_a_large_value(open_store):
    store, value = await open_store(), os.urandom(40_000_000)
    large, small = await store.claim(request("large")), await store.claim(request("small"))
    keys = await write(large)
    writing = asyncio.create_task(large.checkpointer.aput_writes(keys, [("text", value)], "task"))
    writes_meanwhile = 0
    while not writing.done():
        await write(small)
        writes_meanwhile += 1
    assert writes_meanwhile >= 10
    assert (await large.checkpointer.aget_tuple(keys)).pending_writes == [("task", "text", value)]


async def test_a_search_holds_little_of_a_large_store_in_memory(open_store):
    made = []
    await open_store(prepare=lambda store: made.append(store.make_store({})))
    for n in range(200):
        await made[0].aput(("notes", str(n % 7)), str(n), {"n": n, "text": "x" * 100_000})
    tracemalloc.start()
    try:
        found = await made[0].asearch(("notes",), filter={"n": {"$gte": 50}}, offset=148)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [item.key for item in found] == ["51", "50"]
    assert peak < 5_000_000


async def test_erasing_gives_the_space_back_and_a_rewrite_leaves_no_trace(open_store, tmp_path):
    store, draw = await open_store(), random.Random(2)
    for n in range(400):
        user = draw.choice(["leaver", "stayer"])
        text = f"<{user}>" * draw.choice([1, 10, 30, 100, 2000])
        message = request(str(n % 20), user_id=user, content=Content(text))
        await store.settle(message, outcome(text=text))
    before = await store.stored_bytes()
    for n in range(20):
        await store.erase(f"leaver/{n}")
    assert await store.stored_bytes() < 0.75 * before
    assert await store.database.rewrite()
    files = subprocess.run("cat state/*", shell=True, cwd=tmp_path, capture_output=True).stdout
    assert b"<stayer>" in files and b"leaver" not in files


async def test_a_disk_that_is_nearly_full_takes_no_new_work_and_ends_the_old(
    open_store, monkeypatch
):
    made, free = [], 10**9
    store = await open_store(prepare=lambda each: made.append(each.make_store({})))
    monkeypatch.setattr("shutil.disk_usage", lambda _: (10**10, 0, free))
    running, greedy, stored = [await store.claim(request(name)) for name in "abc"]
    await stored.finish(outcome())

    free = database.RESERVE_BYTES + 3_000_000
    with pytest.raises(StorageFull):
        await invoke(greedy, rewriting(5_000_000), {"text": b""})
    with pytest.raises(StorageFull):  # which fits once, but not in the log as well
        await made[0].aput(("notes",), "key", {"text": "x" * 2_500_000})
    assert not store.is_full and await count(store, "chunks") == 0

    free = database.RESERVE_BYTES - 1
    for refused in (store.claim(request("new")), store.accept(request("new"))):
        with pytest.raises(StorageFull):
            await refused
    assert store.is_full and await count(store, "turns") == 3
    assert not await store.database.rewrite()
    assert (await store.claim(stored.turn.request)).outcome
    await write(running)
    await running.finish(outcome())
    free = 10**9
    await until(lambda: not store.is_full)
