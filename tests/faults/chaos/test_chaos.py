import json
import random

import pytest

from tests.faults.chaos.customers import Customers
from tests.faults.chaos.embedded import Embedded
from tests.faults.chaos.faults import REPLICAS, Fault, draw_faults
from tests.faults.chaos.replicas import Replicas
from tests.faults.chaos.trial import run_trial


async def test_replicas_lose_and_double_nothing_under_every_kind_of_fault():
    found = await run_trial(Replicas, 330, draw_faults(random.Random(1), Replicas.KINDS, 10, 1.5))
    assert found.problems == []
    assert found.messages == 333
    assert found.mix == {"approvals": 100, "cancels": 25, "files": 25, "chats": 1}
    assert found.repeated_steps > 0, "the faults interrupted nothing"


async def test_one_agent_with_the_defaults_loses_and_doubles_nothing_under_every_kind_of_fault():
    kinds = ["cut", "second copy", "freeze", "kill", "terminate"]
    faults = [Fault(at, kind, seconds=0.5) for at, kind in enumerate(kinds, 1)]
    found = await run_trial(Embedded, 150, faults, step_seconds=0.2)
    assert found.problems == []
    assert found.mix == {"approvals": 48, "cancels": 12, "files": 12, "chats": 1}
    assert found.faults_under_load.keys() == {*kinds}
    assert found.repeated_steps > 0, "the faults interrupted nothing"


@pytest.mark.parametrize(("form", "processes"), [(Replicas, REPLICAS), (Embedded, 1)])
async def test_the_fault_test_notices_requests_that_are_acknowledged_early(form, processes):
    """What waits for a slot exists only on the queue."""
    kills = [Fault(1, "kill", replica) for replica in range(processes)]
    found = await run_trial(
        form,
        60 * processes,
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
