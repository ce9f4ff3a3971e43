import os
import re
import subprocess
import sys

from tests.faults.random_graphs.trial import repeats
from tests.support import ROOT


def test_random_graphs_give_the_bare_graphs_states_on_both_storages_across_kills():
    """In a process of its own, which has no threads to spoil a fork, and is not measured."""
    options = "--seeds 42 44 --turns 7 --kills 3".split()
    env = {name: value for name, value in os.environ.items() if not name.startswith("COVERAGE")}
    command = [sys.executable, "-m", "tests.faults.random_graphs", *options]
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.search(r"42 turns, \d+ runs of nodes, [1-9]\d* kills, 0 seeds differ", run.stdout)
    for feature in ("entrypoint", "nested subgraph", "send", "input-required", "delegated"):
        assert feature in run.stdout


def test_the_journal_check_tells_a_node_in_progress_from_a_finished_one():
    first, second = ["began", "a", "task a", 0, 1], ["began", "b", "task b", 0, 2]
    assert repeats([first, ["killed"], first, ["stored", "task a"], second]) == []
    assert repeats([first, ["stored", "task a"], ["killed"], first])
    assert repeats([first, second, ["killed"], first])
