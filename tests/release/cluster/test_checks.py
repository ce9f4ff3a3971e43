"""The checks can fail."""

import pytest

from tests.support.exchange import Exchange

from .ledger import Ledger, Run
from .load import Request


@pytest.mark.parametrize(
    ("runs", "is_right"),
    [
        ("0a 1a 2a", True),
        ("0k 1k 1a 2a", True),
        ("0a 1a 1b 2b", False),  # nobody killed a
        ("0k 1k 0a 1a 2a", False),  # a finished step
        ("0a 0b 1a 1b 2a 2b", False),
        ("0k 1k 1k 2k", False),
        ("0a 1a", False),
        ("", False),
    ],
)
def test_only_a_step_that_a_kill_cut_short_may_run_again(runs, is_right):
    ledger = Ledger()
    ledger.killed = {"k"}
    ledger.runs["text"] = [Run(int(step), "pod", process) for step, process in runs.split()]
    assert (ledger.problem("text") is None) == is_right


def reply(text, state="completed"):
    return {"result": {"status": {"state": state, "message": {"parts": [{"text": text}]}}}}


@pytest.mark.parametrize(
    ("replies", "problem"),
    [
        ([reply("c-turn1 after 3")] * 2, None),
        ([], "lost"),
        ([reply("c-turn1 after 3"), reply("c-turn1 after 5")], "two outcomes"),
        ([reply("c-turn1 after 1")], "wrong outcome"),
        ([reply("c-turn1 after 3", "failed")], "wrong outcome"),
        ([{"error": {}}], "wrong outcome"),
    ],
)
def test_a_request_needs_one_right_outcome(replies, problem):
    request = Request("mesh", "c", 1, "start", Exchange("task", "c"))
    request.exchange.replies = replies
    assert problem in request.problem() if problem else request.problem() is None
