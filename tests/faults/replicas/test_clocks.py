"""One replica's clock is an hour fast and the other's an hour slow."""

import itertools

import pytest

from tests.faults.replicas.cluster import history
from tests.runtime.telemetry.watching import Probe
from tests.support.exchange import until
from tests.support.http import HttpCaller

WRONG_CLOCK = """
import os, time
_time, _time_ns = time.time, time.time_ns
_ahead = 3600 if os.environ["REPLICA"] == "fast" else -3600
time.time, time.time_ns = lambda: _time() + _ahead, lambda: _time_ns() + _ahead * 10**9
"""


@pytest.mark.parametrize("graph", ["agent.py:graph", "own_saver.py:graph"])
async def test_no_order_depends_on_a_replicas_clock(cluster, mesh, tmp_path, graph):
    (tmp_path / "sitecustomize.py").write_text(WRONG_CLOCK)
    settings = {"PYTHONPATH": tmp_path, "SAM_TRANSPORTS": "solace,http", "SAM_LEASE_SECONDS": 10}
    replicas = await cluster.start("fast", "slow", graph=graph, **settings)
    for replica in replicas:
        replica.wait_for_log("speaks A2A at")

    async with (
        HttpCaller(Probe(replicas[0]).url) as fast,
        HttpCaller(Probe(replicas[1]).url) as slow,
    ):
        callers = itertools.cycle([fast, slow])
        for over in (lambda: next(callers), lambda: mesh):  # the queue takes turns too
            texts = ["one", "two", "inner_nodes", "a", "b", "inner_nodes", "c", "d"]
            replies = [await over().ask(text, context="chat") for text in texts]
            assert {reply.text for reply in replies[:2]} == {"done by fast", "done by slow"}
            assert [reply.state for reply in replies[2:4]] == ["input-required"] * 2
            assert [replies[4].text, replies[7].text] == ["a then b", "c then d"]
            said = await history(over(), "chat")
            assert [text for text in said if text in ("one", "two")] == ["one", "two"]

        tasks = [(await next(callers).ask("hi", context="list")).task_id for _ in range(4)]
        listed = (await fast.call("tasks/list", {"contextId": "list"})).task["tasks"]
        assert [task["id"] for task in listed] == tasks[::-1]

    # Sent while the graph works, a message answers nothing, whichever replica then asks.
    early = []
    for context in ("first", "second"):
        await mesh.send("late_question", context=context)
        await until(lambda: len(cluster.steps("hold")) > len(early))
        early.append(await mesh.send("yes", context=context))
        await mesh.ask("hi")  # so that the other replica gets the next question
    cluster.open_gate("fast", "slow")
    assert {step.replica for step in cluster.steps("hold")} == {"fast", "slow"}
    for each in early:
        assert "sent before this question" in (await each.ended()).text
