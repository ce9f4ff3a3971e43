"""Events on their way between replicas."""

import asyncio

import pytest

from tests.runtime.storage.relay import Relay
from tests.runtime.storage.tools import outcome, query, request, until


@pytest.fixture
async def holder(url, open_store):
    """A replica that runs a turn: its `mailbox`, its `lease`, and the latest `watches` on it."""
    store = await open_store(url)
    store.lease, store.watches = await store.claim(request(task="a task/1")), set()
    store.mailbox.on_watches(lambda watches: setattr(store, "watches", watches))
    return store


async def watch_of(watcher, holder):
    before = holder.watches
    found = await until(lambda: watcher.mailbox.receive(["a task/1"]))
    [watch] = await until(lambda: holder.watches - before)
    return watch, found["a task/1"]


async def test_events_come_once_and_in_order_then_the_version_changes(url, open_store, holder):
    watcher, stranger = await open_store(url), await open_store(url, agent="Other")
    await stranger.mailbox.receive(["a task/1"])
    watch, first = await watch_of(watcher, holder)
    await until(
        lambda: query(url, "SELECT count(*) > 1 FROM pg_stat_activity WHERE query ~ '^LISTEN'")[0][
            0
        ]
    )
    for batch in (b"1", b"2"):
        assert await holder.mailbox.send(watch, batch)
    await asyncio.wait_for(watcher.mailbox.arrived.wait(), 30)

    [mail] = (await watcher.mailbox.receive(["a task/1"])).values()
    assert mail == (first.version, [(watch.turn_id, b"1"), (watch.turn_id, b"2")])
    await holder.lease.finish(outcome())
    await holder.mailbox.send(watch, b"too late")
    [mail] = (await watcher.mailbox.receive(["a task/1"])).values()
    assert mail.version != first.version and not mail.batches


async def test_a_lost_reply_starts_the_watch_again(url, open_store, holder):
    async with Relay(url) as relay:
        watcher = await open_store(relay.url)
        first, _ = await watch_of(watcher, holder)
        relay.lose_reply_to = b"sam_take_events"
        assert await watcher.mailbox.receive(["a task/1"]) is None
        second, _ = await watch_of(watcher, holder)
        assert second.id != first.id
        await watcher.close()
    await until(lambda: not holder.watches)


async def test_erasing_takes_undelivered_events_too(url, open_store, holder):
    watch, _ = await watch_of(await open_store(url), holder)
    await holder.mailbox.send(watch, b"private")
    assert query(url, "SELECT events FROM sam_events") == [(b"private",)]

    await holder.erase(holder.lease.turn.request.conversation)
    assert query(url, "SELECT events FROM sam_events") == []
