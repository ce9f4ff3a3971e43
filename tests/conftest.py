"""Rules for the whole suite."""

import os
import uuid

import pytest

pytest_plugins = ["tests.support.fixtures"]


def pytest_configure(config):
    config.addinivalue_line("markers", "tools: needs a program such as node or pgbouncer")
    config.addinivalue_line("markers", "alone: weighs a process, so no other test runs beside it")
    config.addinivalue_line("markers", "newer_langgraph: needs what LangGraph 1.0.0 lacks")


@pytest.fixture(autouse=True)
def _state_folder(tmp_path_factory, monkeypatch):
    """So that no test finds another's conversations, or leaves its own in the clone."""
    monkeypatch.setenv("AGENT_STATE_DIR", str(tmp_path_factory.getbasetemp() / uuid.uuid4().hex))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = _fail_if_skipped((yield))
    if call.excinfo and call.excinfo.typename == "NoPostgres" and not os.environ.get("CI"):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, "needs Postgres")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def _fail_if_skipped(report):
    """A skipped test checks nothing while the run stays green."""
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"A skipped test counts as a failure: {report.longrepr}"
        vars(report).pop("wasxfail", None)
    return report
