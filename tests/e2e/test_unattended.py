"""Schedulers, event gateways, MCP clients and evaluations, which take any Task for a success."""

import pytest

from tests.support.mesh import new_id


@pytest.mark.parametrize(
    ("prefix", "properties"),
    [
        ("scheduled_task_", {}),
        ("event-mesh-session-", {}),
        ("mcp-client-", {}),
        ("", {"clientId": "scheduler_1"}),
        *(("", {"trigger": trigger}) for trigger in ("scheduled", "event", "eval")),
    ],
)
async def test_a_question_or_a_failure_is_an_error_and_nothing_is_an_answer(
    sam, prefix, properties
):
    context = new_id(prefix)
    asked, following, failed = [
        await sam.ask(text, context=context, properties=properties)
        for text in ("confirm", "yes", "fail")
    ]

    assert "Nobody is there to answer" in asked.error["message"]
    assert following.text == "echo: yes"
    assert failed.error["message"].startswith("The agent failed.")
