"""The agent against rules that a real broker has."""

import pytest

from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.settings.service import MeshSettings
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


@pytest.mark.parametrize(("namespace", "rule"), [("r&d", "none of"), ("n" * 100, "at most 200")])
def test_a_namespace_that_gives_a_bad_queue_name_is_named(namespace, rule):
    settings = {"namespace": namespace, "queue_type": "shared"}
    with pytest.raises(SetupError, match=f"SAM_NAMESPACE .*{rule}.*SAM_QUEUE_NAME"):
        MeshSettings(**settings).queue_for("A" * 100)
    assert MeshSettings(**settings, queue_name="q").queue_for("A" * 100) == "q"


def test_the_queue_has_sams_name_and_a_temporary_one_may_be_longer():
    assert MeshSettings(namespace="/acme/dev/").queue_for("Echo") == "acme/dev/q/a2a/Echo"
    assert len(MeshSettings(namespace="n" * 100).queue_for("A" * 100)) == 207
