"""The agent against rules that a real broker has."""

import pytest

from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.settings.serving import MeshSettings
from tests.support.broker import BrokerProcess
from tests.support.exchange import until
from tests.support.fixtures import Site


async def test_a_reply_for_a_caller_that_has_gone_frees_its_slot():
    with BrokerProcess(refuse_unmatched=True) as broker, Site(broker.url) as site:
        agent = site.start(SAM_MAX_CONCURRENT_REQUESTS=1)
        async with site.caller() as caller:
            copies = []
            await caller.connection.subscribe(["gone"], copies.append)
            await caller.send("hello", properties={"replyTo": "gone"})
            assert (await caller.ask("hello")).text == "echo: hello"
            await until(lambda: "Gave up on a reply" in agent.log)

        assert agent.log.count("reply to 'gone'") == 1
        assert len(copies) > 1 and len({copy.payload for copy in copies}) == 1


@pytest.mark.parametrize("name", ["a;b", "a*", "a'", "a/", "/a", "a//b", "#a", "x" * 201])
def test_a_bad_queue_name_is_refused(monkeypatch, name):
    monkeypatch.setenv("SAM_QUEUE_NAME", name)
    with pytest.raises(SetupError, match="SAM_QUEUE_NAME="):
        MeshSettings.from_env()


def test_a_namespace_that_gives_a_bad_queue_name_is_named():
    with pytest.raises(SetupError, match=r"SAM_NAMESPACE .*none of.*SAM_QUEUE_NAME"):
        MeshSettings(namespace="r&d").queues_for("A")
    assert MeshSettings(namespace="r&d", queue_name="q").queues_for("A").durable == "q"


def test_the_queue_has_sams_name():
    names = MeshSettings(namespace="/acme/dev/").queues_for("Echo")
    assert names.durable == names.temporary == "acme/dev/q/a2a/Echo"


@pytest.mark.parametrize("letter", ["n", "é"])
def test_names_too_long_for_a_durable_queue_are_shortened_and_stay_apart(letter):
    settings = MeshSettings(namespace=letter * 100)
    one, other = (settings.queues_for("A" * 99 + last) for last in "12")
    durable = {*one[1:], *other[1:]}
    assert len(durable) == 6 and max(len(name.encode()) for name in durable) <= 200
    assert len(one.temporary) == 207
