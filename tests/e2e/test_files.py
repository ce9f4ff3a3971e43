"""Files by reference, with and without SAM's store."""

import json

import pytest

from tests.support.broker import BrokerProcess
from tests.support.fixtures import Site


async def test_a_stored_file_comes_back_by_reference_or_by_name_to_its_owner_only(sam):
    made = await sam.ask("file")
    [file] = made.files
    assert made.task["metadata"]["produced_artifacts"] == [{"filename": "out.csv", "version": 0}]
    reference = {"files": [("out.csv", "text/csv", file["uri"])]}
    named = {"metadata": {"invoked_with_artifacts": [{"filename": "out.csv", "version": "latest"}]}}
    for how in (reference, named, reference | named):
        seen = json.loads((await sam.ask("inspect", context=made.context_id, **how)).text)
        assert [each["content"] for each in seen["files"]] == [b"a,b\n".hex()]
    refused = await sam.ask("inspect", context=made.context_id, user="eve", **reference)
    assert refused.state == "failed" and "another user" in refused.text


@pytest.mark.parametrize(("properties", "copies"), [({}, 1), ({"traceId": "sam2"}, 0)])
async def test_a_streamed_file_is_in_the_task_too_except_for_sam_2(sam, properties, copies):
    made = await sam.ask("file", properties=properties)
    assert [file["name"] for file in made.files] == ["out.csv"]
    assert sum("file" in part for part in made.task["status"]["message"]["parts"]) == copies


async def test_an_answer_too_large_for_a_message_becomes_a_file(sam, shared_site):
    asked = await sam.ask("long 10000001", stream=False)
    assert asked.state == "completed" and "answer.md" in asked.text
    [stored] = shared_site.store.glob(f"**/{asked.context_id}/answer.md/0")
    assert stored.read_bytes() == b"x" * 10_000_001


async def test_without_a_store_the_failure_names_the_setting(site, mesh):
    agent = site.start()
    assert (await mesh.ask("file")).files
    assert "Web UI cannot open" in agent.log
    upload = [("a.txt", "text/plain", "artifact://Tester/ada/chat/a.txt?version=0")]
    for asked in (
        await mesh.ask("inspect", files=upload),
        await mesh.ask("long 10000001", stream=False),
        await mesh.ask("file 2000000"),
    ):
        assert asked.state == "failed" and "SAM_ARTIFACT_DIR" in asked.text


async def test_an_answer_past_the_brokers_own_limit_is_a_clear_failure():
    with BrokerProcess(max_message_size=50_000) as broker, Site(broker.url) as site:
        site.start()
        async with site.caller() as mesh:
            asked = await mesh.ask("long 60000", stream=False)
    assert asked.state == "failed" and "too large" in asked.text


@pytest.mark.parametrize("link", ["artifact://app/ada/chat/report.pdf", "artifact://nonsense"])
async def test_a_link_with_no_version_is_passed_on_as_it_is(sam, link):
    done = await sam.ask(f"link {link}", stream=False)
    assert (done.state, done.files[0]["uri"]) == ("completed", link)
