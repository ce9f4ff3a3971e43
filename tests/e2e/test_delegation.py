"""Tasks that an agent or a workflow delegates."""

import json
import re

from tests.support.exchange import message_parts
from tests.support.mesh import new_id


async def delegated(sam, text, **options):
    return await (await sam.delegate(text, **options)).ended()


def node_parts(value, *, reminder=True):
    request = {"type": "structured_invocation_request", "suggested_output_filename": "node.json"}
    source = ("in.json", "application/json", json.dumps(value).encode())
    reminders = message_parts("\nREMINDER: When you complete this task, do this.") * reminder
    return message_parts(data=request, files=[source]) + reminders


async def test_a_delegated_task_sees_the_history_and_leaves_it_as_it_was(sam):
    context = (await sam.ask("one")).context_id
    await delegated(sam, "aside", context=context)
    assert (await delegated(sam, "history", context=context)).text == '["one", "echo: one"]'
    assert (await sam.ask("history", context=context)).text == '["one", "echo: one"]'


async def test_delegated_tasks_run_beside_their_siblings_and_the_conversation(sam):
    own = await (await sam.send("sleep 60")).reached("sleeping")
    sibling = await (await sam.delegate("sleep 60", context=own.context_id)).reached("sleeping")
    assert (await delegated(sam, "hi", context=own.context_id)).text == "echo: hi"
    await sam.cancel(own.task_id)
    await sam.cancel(sibling.task_id)


async def test_only_its_callers_next_request_resumes_a_paused_task(sam):
    context = new_id()
    assert (await delegated(sam, "ask", context=context)).state == "input-required"
    assert (await sam.ask("Paris", context=context)).text == "echo: Paris"
    assert (await delegated(sam, "Rome", context=context, by="Other")).text == "echo: Rome"
    assert (await delegated(sam, "Lyon", context=context)).text == 'got "Lyon"'
    assert (await delegated(sam, "Oslo", context=context)).text == "echo: Oslo"


async def test_two_paused_siblings_are_told_apart_by_reference(sam):
    together = {"context": new_id(), "parent": "p", "properties": {"timestamp": 1000}}
    await delegated(sam, "ask", **together)
    assert (await delegated(sam, "confirm", **together)).text.startswith("Delete it?")
    context = together["context"]
    unsure = await delegated(sam, "yes", context=context)
    reference = re.search(r"(ref-\w+): Delete it", unsure.text)[1]
    assert (await delegated(sam, f"{reference}: no", context=context)).text == "kept"
    assert (await delegated(sam, "Lyon", context=context)).text == 'got "Lyon"'


async def test_a_workflow_node_returns_its_output_as_a_stored_file(sam, shared_site):
    done = await sam.ask(parts=node_parts({"text": "hi"}), stream=False)
    assert done.task["status"]["message"]["parts"][0]["data"] == {
        "type": "structured_invocation_result",
        "status": "success",
        "output_artifact_ref": {"name": "node.json", "version": 0},
    }
    [stored] = shared_site.store.glob(f"**/{done.context_id}/node.json/0")
    assert json.loads(stored.read_text()) == {"text": "echo: hi"}


async def test_a_question_fails_a_workflow_node_rather_than_pass_as_its_output(sam):
    done = await sam.ask(parts=node_parts({"text": "ask"}), stream=False)
    assert done.state == "failed" and "Which city?" in done.text


async def test_without_a_store_only_sam_2_can_take_a_nodes_output(site, mesh):
    site.start("structured.py:graph")
    parts = node_parts({"item": "pen", "quantity": 2}, reminder=False)
    inline = await mesh.ask(parts=parts, stream=False, properties={"traceId": "t"})
    assert inline.task["status"]["message"]["parts"][0]["data"] == {"total": 6}
    refused = await mesh.ask(parts=parts, stream=False)
    assert refused.state == "failed" and "SAM_ARTIFACT_DIR" in refused.text
