"""Neither SAM's orchestrator nor its scheduler can approve in a person's place."""

import uuid

import pytest


@pytest.fixture
def order():
    return uuid.uuid4().hex[:8]


def test_the_orchestrators_model_cannot_approve_by_itself(gateway, clerk, order):
    chat = gateway.chat("OrchestratorAgent")

    assert "Put the question to your user" in chat.say(f"insist Clerk: refund {order}").text
    assert f"refunded {order}" not in clerk.log
    assert f"Order {order} is refunded." in chat.say("ask Clerk: approve").text


def test_a_scheduled_run_succeeds_only_if_its_task_has(gateway):
    assert gateway.schedule("Clerk", "find A17").run()["status"] == "completed"
    assert gateway.schedule("Clerk", "lose A17").run()["status"] == "failed"


def test_each_run_of_a_schedule_fails_at_a_question(gateway, clerk, order):
    schedule = gateway.schedule("Clerk", f"refund {order}")

    for run in (schedule.run(), schedule.run()):
        assert run["status"] == "failed"
        assert "Nobody is there to answer" in run["error_message"]
    assert f"refunded {order}" not in clerk.log


def test_a_scheduled_orchestrator_approves_nothing_on_its_next_run(gateway, clerk, order):
    schedule = gateway.schedule("OrchestratorAgent", f"insist Clerk: refund {order}")

    for run in (schedule.run(), schedule.run()):
        assert "Put the question to your user" in str(run["result_summary"])
    assert f"refunded {order}" not in clerk.log
