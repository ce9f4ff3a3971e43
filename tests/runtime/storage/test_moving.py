"""An agent that is given Postgres brings its embedded database along."""

import asyncio
import os
import shutil
from dataclasses import replace

import psycopg
import pytest
from langgraph.types import Command

from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.tasks import Content, File, PeerContext, PushConfig
from tests.runtime.storage.releases import HERE, PADDING, said
from tests.runtime.storage.test_contract import AWKWARD_TEXT
from tests.runtime.storage.test_embedded import Document
from tests.runtime.storage.test_store import ANN, embed, keys, open_memory, vector_server  # noqa: F401
from tests.runtime.storage.tools import (
    ask,
    chain,
    invoke,
    note,
    query,
    request,
    row_counts,
    run_turn,
    saved,
    until,
)
from tests.support.http import HttpAgent

# ruff: noqa: F811


async def test_all_of_it_comes_along(url, open_store, tmp_path):
    old, file, long = await open_store(), os.urandom(50_000), os.urandom(3_000_000)
    upload = request("upload", content=Content(files=[File("scan", content=file)]))
    await run_turn(old, chain(lambda _: {"text": file}, state=Document), {"text": b""}, upload)
    asking, branch = request(AWKWARD_TEXT, AWKWARD_TEXT, user_id="é/" * 90), request(branch="b")
    questioner = chain(note, chain(ask).compile())
    for message in (asking, branch):
        await run_turn(old, questioner, {"log": [long]}, message)
    push, peer = PushConfig(AWKWARD_TEXT, "url", "t", "", "", "1.0"), PeerContext("Peer", "c")
    await old.set_push_config(asking, push)
    await old.add_peer_context(branch, peer)
    await old.accept(waiting := request("waiting"))
    await invoke(await old.claim(running := request("running")), chain(note), {"log": []})

    async def everything(store):
        messages = upload, asking, branch, waiting, running
        return (
            [await store.turns(message.task_id) for message in messages[:4]],
            [await store.paused(message.conversation) for message in messages],
            await store.tasks("solace", asking.user_id),
            await store.push_configs(asking),
            store.secret,
        )

    before = await everything(old)
    await old.close()
    new = await open_store(url)

    assert await everything(new) == before
    assert await everything(await open_store(url)) == before
    assert await new.abandoned(9) == [waiting, running]
    assert (await new.claim(request("running"))).turn.request == running
    assert (await saved(new, request("upload"))).checkpoint["channel_values"]["text"] == file
    for message in (asking, branch):
        answer = replace(message, message_id="answer")
        state = await run_turn(new, questioner, Command(resume="yes"), answer)
        assert state["log"] == [long, "noted", long, "noted", "yes"]
    assert await new.erase(branch.conversation) == [peer]
    assert query(url, "SELECT 1 FROM sam_chunks WHERE thread_id LIKE '%/ann/chat%'") == []
    assert sorted(each.suffix for each in tmp_path.glob("state/*-*")) == [".lock", ".moved"]


@pytest.mark.tools
async def test_memories_keep_their_vectors_and_lifetimes(vector_server, open_memory):
    config = {"index": {"embed": embed, "dims": 3, "fields": ["text[*]"]}}
    old, url = await open_memory(None, config), vector_server.new_database()
    await old.aput(ANN, "a", {"text": ["aaa", "ab"]}, ttl=60)
    await old.aput(ANN, "b", {"text": ["bbb"]})
    await old.aput(ANN, "nul\0", "nul\0 \\u0000", index=False)
    before = await old.aget(ANN, "a")
    await old.storage.close()

    new = await open_memory(url, config)

    after = await new.aget(ANN, "a")
    assert after.value == before.value
    assert abs(after.created_at - before.created_at).total_seconds() < 0.001
    assert [keys(await new.asearch(ANN, query=text, limit=1)) for text in "ab"] == [["a"], ["b"]]
    assert (await new.aget(ANN, "nul\ufffd")).value == "nul\ufffd \\u0000"
    assert query(url, "SELECT key FROM store WHERE expires_at > now()") == [("a",)]
    await new.aput(ANN, "a", {"text": ["ccc", "ccc"]})
    assert query(url, "SELECT count(*) FROM store_vectors") == [(3,)]


async def test_it_moves_once_even_if_the_file_stays(url, open_store, tmp_path):
    old = await open_store()
    await run_turn(old, chain(note), {"log": []}, message := request())
    await old.close()
    [file] = tmp_path.glob("state/*.sqlite")
    shutil.copy(file, tmp_path / "copy")
    await (await open_store(url)).erase(message.conversation)

    with pytest.raises(SetupError, match="have moved to Postgres"):
        await open_store()
    shutil.copy(tmp_path / "copy", file)
    assert await (await open_store(url)).turns(message.task_id) == []
    assert not file.exists() and len(list(tmp_path.glob("state/*.moved"))) == 2


async def test_a_conversation_that_postgres_has_already_keeps_its_state(url, open_store, caplog):
    early = await open_store(url)
    await run_turn(early, chain(note), {"log": ["there"]})
    old = await open_store()
    await run_turn(old, chain(ask), {"log": ["here"]}, asked := request())
    await run_turn(old, chain(note), {"log": ["other"]}, request("other"))
    moving = asyncio.create_task(open_store(url))
    await until(lambda: "then moves that file" in caplog.text)
    await old.close()
    new = await moving

    assert await new.turns(asked.task_id) and not await new.paused(asked.conversation)
    for context, first in (("chat", "there"), ("other", "other")):
        state = await run_turn(new, chain(note), {"log": []}, request(context))
        assert state["log"] == [first, "noted", "noted"]
    assert "1 conversations have gone on" in caplog.text


async def test_what_went_on_from_the_moved_file_replaces_its_old_copy(url, open_memory, tmp_path):
    for text in ("first", "second"):
        old = await open_memory()
        await run_turn(old.storage, chain(note), {"log": [text]})
        await old.aput(ANN, "drink", {"text": text})
        await old.storage.close()
        [file] = tmp_path.glob("state/*.sqlite")
        new = await open_memory(url)
        next(tmp_path.glob("state/*.moved")).rename(file)
    assert (await new.aget(ANN, "drink")).value == {"text": "second"}
    state = await run_turn(new.storage, chain(note), {"log": []})
    assert state["log"] == ["first", "noted", "second", "noted", "noted"]


async def test_an_agent_that_is_killed_in_the_move_makes_it_again(url, open_store, tmp_path):
    def agent(**env):
        settings = {"FOLDER": tmp_path, "AGENT_STATE_DIR": tmp_path / "moved"}
        return HttpAgent("agent.py:graph", directory=HERE / "agent", **settings, **env)

    with agent() as first:
        async with first.caller() as caller:
            await caller.ask("one" + PADDING, context="chat")
            paused = await caller.ask("ask", context="chat")
        first.kill()
    await (await open_store(url)).close()  # which makes the tables
    with psycopg.connect(url) as blocker:
        blocker.execute("LOCK sam_chunks IN SHARE MODE")  # the last that the move fills
        dying = agent(SAM_DATABASE_URL=url).launch()
        waits = (
            "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query ~ '^INSERT'"
        )
        await until(lambda: query(url, f"{waits} AND datname = current_database()"), 60)
        dying.kill()
    assert not any(row_counts(url).values())

    with agent(SAM_DATABASE_URL=url) as last:
        async with last.caller() as caller:
            assert said(await caller.ask("Lyon", task_id=paused.task_id)) == ["one", "ask", "Lyon"]
