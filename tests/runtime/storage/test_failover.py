"""A standby takes over without the last writes. Only those are lost."""

import asyncio
import base64
import json

import pytest

from solace_agent_mesh_langgraph.storage.contract import LeaseLost
from tests.runtime.storage.releases import FILE, PADDING, said, start  # noqa: F401
from tests.runtime.storage.tools import (
    chain,
    invoke,
    note,
    outcome,
    query,
    request,
    run_turn,
    until,
    write,
)
from tests.support.postgres import PostgresServer

pytestmark = pytest.mark.tools

WHOLE = "SELECT sam_join(thread_id, blob) FROM checkpoint_blobs WHERE type LIKE 'sam_chunks:%'"


@pytest.fixture(scope="module")
def server():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def url(server):
    return server.url()


async def test_only_the_leases_that_have_lost_writes_end(server, url, open_store):
    store = await open_store(url, agent="Leases")
    kept, writing, finishing, branch, earlier = [
        await store.claim(each)
        for each in (*map(request, "abc"), request("d", branch="b"), request("e"))
    ]
    await asyncio.gather(*(write(lease) for lease in (kept, writing) for _ in range(3)))
    await asyncio.to_thread(server.copy_to_standby)
    await write(writing)
    await write(finishing)
    await earlier.finish(outcome())
    later = await store.claim(request("e"))
    await run_turn(store, chain(note), {"log": [PADDING]}, request("d"))
    await branch.checkpointer._tables.present([])  # as it asks for its conversation's chunks
    await asyncio.to_thread(server.fail_over)

    for call in (write(writing), finishing.finish(outcome()), write(branch), write(later)):
        with pytest.raises(LeaseLost):
            await call
    await asyncio.gather(write(kept), write(kept))
    await kept.finish(outcome())
    assert not await store.was_erased(later.turn.request)
    # The standby's older lease is freed, and its turn goes first.
    assert (await until(lambda: store.claim(later.turn.request))).turn == earlier.turn


async def test_a_branch_links_to_no_chunk_that_its_conversation_has_lost(server, url, open_store):
    store, first, second = await open_store(url, agent="Branch"), PADDING, PADDING[::-1]
    await run_turn(store, chain(note), {"log": [first]})
    branch = await store.claim(message := request(branch="b"))
    await asyncio.to_thread(server.copy_to_standby)
    await run_turn(store, chain(note), {"log": [second]})
    await branch.checkpointer._values._inherit()  # the moment before its first write
    await asyncio.to_thread(server.fail_over)

    with pytest.raises(LeaseLost):
        await invoke(branch, chain(note), {"log": [first, second]})
    await invoke(await until(lambda: store.claim(message)), chain(note), {"log": [first, second]})
    assert query(url, WHOLE)


async def test_a_turn_that_the_standby_lacks_is_answered_and_the_chat_stays_whole(
    server,
    url,
    start,  # noqa: F811
    tmp_path,
):
    async with start().caller() as caller:
        await caller.ask("one" + PADDING, context="chat")
        await asyncio.to_thread(server.copy_to_standby)
        await caller.ask("lost" + PADDING[::-1], context="chat")
        held = await caller.send("hold" + PADDING, context="chat", files=[("a.pdf", "x/y", FILE)])
        await until((tmp_path / "holding").exists)
        await asyncio.to_thread(server.fail_over)
        (tmp_path / "gate").touch()
        assert said(await held.ended()) == ["one", "hold"]
        assert json.loads(held.text)["files"] == [base64.b64encode(FILE).decode()]
    assert query(url, WHOLE)


async def test_an_erased_turn_is_told_from_a_lost_one(url, open_store):
    store = await open_store(url, agent="Erased")
    running, taken_over = await store.claim(request("a")), await store.claim(request("b"))
    query(url, "DELETE FROM sam_leases WHERE thread_id = %s", taken_over.thread_id)
    await (await store.claim(taken_over.turn.request)).finish(outcome())
    for lease in (running, taken_over):
        assert not await store.was_erased(lease.turn.request)
        await store.erase(lease.turn.request.conversation)
        assert await store.was_erased(lease.turn.request)
