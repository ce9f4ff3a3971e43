"""How a real broker can be set up, played by the development broker."""

import asyncio
import time

import pytest

from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.mesh.solace import PublishError, QueueSpec, receivers

SHARED = QueueSpec("q", shared=True)


async def test_a_message_for_no_queue_is_refused_but_reaches_subscribers(
    start_broker, connect, inbox, new_inbox
):
    connection = await connect(start_broker(refuse_unmatched=True).url)
    await connection.subscribe(["t"], direct := new_inbox())
    with pytest.raises(PublishError) as refusal:
        await connection.deliver("t", b"early")
    assert (refusal.value.unmatched, refusal.value.permanent) == (True, False)

    await connection.consume(SHARED, ["t"], inbox)
    await connection.deliver("t", b"matched")
    assert await inbox.holds(1) == [b"matched"]
    assert await direct.holds(2) == [b"early", b"matched"]


async def test_a_standby_on_an_exclusive_queue_warns_and_takes_over(
    start_broker, connect, inbox, new_inbox, until, caplog, monkeypatch
):
    monkeypatch.setattr(receivers, "STANDBY_SECONDS", 0.3)
    url = start_broker(queues={"q": ["t"]}, exclusive_queues=True).url
    first, second = await connect(url), await connect(url)
    await first.consume(SHARED, ["t"], new_inbox())
    for connection in (first, second):
        await connection.consume(QueueSpec("non-exclusive", shared=True), ["t"], new_inbox())
    await second.consume(SHARED, ["t"], inbox)

    await until(lambda: "The queue 'q' is exclusive" in caplog.text)
    await asyncio.sleep(0.1)
    assert len(caplog.records) == 1
    await first.close()
    await second.deliver("t", b"x")
    assert await inbox.holds(1) == [b"x"]


async def test_a_queue_of_another_user_is_explained(broker, connect, topic, inbox):
    async def consume_as(user):
        connection = await connect(broker.url, {"authentication.basic.username": user})
        await connection.consume(QueueSpec(topic, shared=True), [topic], inbox)

    await consume_as("ann")
    with pytest.raises(SetupError, match=r"Another user probably owns it.*SAM_QUEUE_NAME"):
        await consume_as("bob")
    await consume_as("ann")


async def test_a_user_who_may_not_create_the_queue_is_not_told_of_an_owner(
    start_broker, connect, inbox
):
    connection = await connect(start_broker(forbid_queues="durable").url)
    with pytest.raises(SetupError, match="right to create"):
        await connection.consume(SHARED, ["t"], inbox)


@pytest.mark.parametrize("shared", [True, False])
async def test_bad_queue_names_are_refused(broker, connect, inbox, shared):
    connection = await connect(broker.url)
    too_long = ["x" * 201] if shared else []  # The client cuts a temporary name to fit.
    for name in ("a;b", "a'b", "a<b", "a?b", "a&b", "a*", "a/", "/a", "a//b", *too_long):
        with pytest.raises(SetupError, match="refuses the queue"):
            await connection.consume(QueueSpec(name, shared), ["t"], inbox)
    await connection.consume(QueueSpec("é b/#c/" + "x" * 190, shared), ["t"], inbox)


async def test_the_default_size_limit_is_a_real_queues(start_broker, connect):
    connection = await connect(start_broker().url)
    await connection.deliver("t", b"x" * 9_999_000)
    with pytest.raises(PublishError) as refusal:
        await connection.deliver("t", b"x" * 10_000_001)
    assert refusal.value.permanent


async def test_a_refused_subscription_spoils_nothing(start_broker, connect, inbox):
    connection = await connect(start_broker(refuse_subscribe=["no/>"]).url)
    with pytest.raises(SetupError, match=r"SUBSCRIPTION_ACL_DENIED.*ACL profile"):
        await connection.subscribe(["no/way"], inbox)
    await connection.subscribe(["yes"], inbox)
    await connection.deliver("yes", b"x")
    assert (await inbox.holds(1), connection.connected) == ([b"x"], True)


async def test_only_a_long_silence_shows_that_a_message_was_not_waiting(
    start_broker, connect, inbox, monkeypatch
):
    connection = await connect(start_broker(queues={"q": ["t"]}).url)
    await connection.deliver("t", b"waited")
    await connection.consume(SHARED, ["t"], inbox)
    await inbox.holds(1)
    monkeypatch.setattr(receivers, "QUIET_SECONDS", 0.3)
    began = time.time()
    await asyncio.sleep(0.5)
    await connection.deliver("t", b"fresh")
    await inbox.holds(2)
    assert inbox[0].queued_after == 0 and began < inbox[1].queued_after < time.time()
