import json
import random

from tests.chaos.customers import Customers
from tests.chaos.faults import REPLICAS, Fault, draw_faults
from tests.chaos.trial import run_trial


async def test_nothing_is_lost_or_doubled_under_every_kind_of_fault():
    found = await run_trial(330, draw_faults(random.Random(1), 10, interval=1.5))
    assert found.problems == []
    assert found.messages == 333
    assert found.mix == {"approvals": 100, "cancels": 25, "files": 25, "chats": 1}
    assert found.repeated_steps > 0, "the faults interrupted nothing"


async def test_the_fault_test_notices_requests_that_are_acknowledged_early():
    """What waits for a slot exists only on the queue."""
    kills = [Fault(1, "kill", replica, 0) for replica in range(REPLICAS)]
    found = await run_trial(
        180,
        kills,
        step_seconds=0.4,
        patience=4,
        acknowledge_early=True,
        SAM_MAX_CONCURRENT_REQUESTS=1,
    )
    # Slow replicas could look the same, but these have never recorded the request.
    lost = [problem.split("(")[1][:-1] for problem in found.problems if problem.startswith("lost")]
    assert any(all(task_id not in log for log in found.logs) for task_id in lost)


def test_the_journal_check_tells_a_step_in_progress_from_a_checkpointed_one():
    def problems(*runs, freezes=(), replied_at=9):
        customers = Customers(None)
        customers.kept = {"note": ["note", "planned", "reserved"]}
        customers.replied_at = {"note": replied_at}
        lines = [json.dumps(["note", *run, 7, at]) for at, run in enumerate(runs)]
        customers.check_journal(lines, freezes)
        return [problem.partition(":")[0] for problem in customers.problems]

    plan, reserve = ("plan", "note"), ("reserve", "planned")
    assert problems(plan, plan, reserve, reserve) == []
    assert problems(plan, reserve, plan) == ["a checkpointed step ran again"]
    assert problems(plan, reserve, reserve, replied_at=1.5) == ["a checkpointed step ran again"]
    assert problems(plan, reserve, plan, freezes=[(7, 1.5)]) == []
    assert problems(plan, ("reserve", "other")) == ["a checkpointed step was replaced"]
