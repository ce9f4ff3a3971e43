import json
import logging
from datetime import date

import pytest

from solace_agent_mesh_langgraph.telemetry.logs import JsonFormatter
from tests.runtime.telemetry.watching import Probe
from tests.support.broker import BrokerProcess
from tests.support.fixtures import Site
from tests.support.postgres import PASSWORD


async def test_json_logs_are_one_object_a_line_with_the_tasks_ids(site, mesh):
    agent = site.start(LOG_FORMAT="json")
    failed = await mesh.ask("fail", context='two\nlines "quoted"')
    assert agent.stop() == 0
    lines = [json.loads(line) for line in agent.log.splitlines()]
    assert all({"time", "level", "logger", "message"} <= line.keys() for line in lines)
    error, ending = (line for line in lines if line.get("task_id") == failed.task_id)
    assert error["context_id"] == ending["context_id"] == failed.context_id
    assert error["level"] == "ERROR"
    assert "ValueError" in error["exception"]
    assert ending["message"].startswith("Task failed after")
    assert error["agent"] == ending["agent"] == "Tester"
    assert ending["outcome"] == "failed"
    assert f"{ending['duration_seconds']:.3f} s" in ending["message"]
    assert "outcome" not in error


def test_a_warning_from_importing_langgraph_is_json_too(site, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, warnings\n"
        "def warn(event, details):\n"
        "    if event == 'import' and details[0] == 'langgraph':\n"
        "        warnings.warn('going away')\n"
        "sys.addaudithook(warn)\n"
    )
    # Another command than the usual one, which imports LangGraph first to measure coverage.
    command = ["-c", "from solace_agent_mesh_langgraph.cli import main; main()", "run"]
    agent = site.start(command=command, LOG_FORMAT="json", PYTHONPATH=tmp_path)
    assert agent.stop() == 0
    assert any("going away" in json.loads(line)["message"] for line in agent.log.splitlines())


class Unprintable:
    def __str__(self):
        raise RuntimeError


def logged(extra):
    record = logging.root.makeRecord("graph", logging.INFO, "", 0, "hi", (), None, extra=extra)
    line = JsonFormatter().format(record)
    assert line.isascii() and line.isprintable()
    fields = json.loads(line, parse_constant=pytest.fail)
    assert fields.pop("time").endswith("+00:00")
    assert [fields.pop(name) for name in ("level", "logger", "message")] == ["INFO", "graph", "hi"]
    return fields


def test_any_extra_becomes_a_field():
    (circle := []).append(circle)
    plain = {"order": 7, "cart": {"items": [1.5, None]}, 'a"\n': '"}\n{\u2028\x1b\ud800'}
    assert logged(plain) == plain
    assert logged({1: date(2026, 1, 2), "error": [ValueError("no")]}) == {
        "1": "2026-01-02",
        "error": ["no"],
    }
    awkward = [float("nan"), circle, {(1, 2): 3}, Unprintable(), 10**5000]
    shown = [logged({"value": value})["value"] for value in awkward]
    assert shown == ["nan", "[[...]]", "{(1, 2): 3}", "<Unprintable>", "<int>"]


def test_an_extra_cannot_pass_for_one_of_our_fields():
    ours = "time level logger agent task_id context_id outcome duration_seconds exception".split()
    assert logged(dict.fromkeys(ours, "x")) == {f"extra_{name}": "x" for name in ours}
    assert logged({"extra_agent": 1, "agent": 2}) == {"extra_agent": 1, "extra_extra_agent": 2}


@pytest.mark.parametrize("log_format", ["text", "json"])
async def test_no_secret_or_message_text_reaches_logs_or_metrics(postgres_server, log_format):
    with BrokerProcess() as broker, Site(broker.url) as site:
        agent = site.start(
            "tools.py:graph",
            LOG_FORMAT=log_format,
            SAM_HTTP_PORT=0,
            SAM_HTTP_TOKEN="PRIVATE-http",
            SOLACE_BROKER_PASSWORD="PRIVATE-broker",
            SAM_DATABASE_URL=postgres_server.new_database(),
            SAM_QUEUE_TYPE="shared",
        )
        properties = {"authToken": "PRIVATE-token", "a2aUserConfig": '{"key": "PRIVATE-key"}'}
        async with site.caller() as mesh:
            file = ("notes.txt", "text/plain", b"PRIVATE-file")
            await mesh.ask("PRIVATE-text", data={"a": "PRIVATE-data"}, files=[file])
            paused = await mesh.ask('[["delete", {"name": "PRIVATE-arg"}]]', properties=properties)
            await mesh.ask("PRIVATE-unclear", context=paused.context_id)
            done = await mesh.ask("approve", context=paused.context_id, properties=properties)
            assert "deleted PRIVATE-arg" in done.text
            assert (await (await mesh.raw(b'{"PRIVATE-broken')).ended()).error
            assert (await mesh.ask(parts=[{"kind": "PRIVATE-kind"}])).error
        metrics = (await Probe(agent).get("/metrics")).text
        assert agent.stop() == 0
        assert done.task_id in agent.log
        for shown in (agent.log, metrics):
            assert "PRIVATE" not in shown
            assert PASSWORD not in shown
