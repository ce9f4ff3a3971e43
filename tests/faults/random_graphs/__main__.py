"""The comparison of random graphs: `python -m tests.faults.random_graphs`."""

import gc
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context

import click

import solace_agent_mesh_langgraph.storage.postgres.storage  # noqa: F401  (once, for all the forks)
from tests.support.postgres import PostgresServer

from .trial import run_seed

STORAGES = ["sqlite", "postgres"]


@click.command(context_settings={"show_default": True})
@click.option("--seeds", nargs=2, default=(1, 300), help="The first and the last.")
@click.option("--turns", default=10, type=click.IntRange(1), help="For each seed.")
@click.option("--kills", default=5, type=click.IntRange(0), help="At most, on each storage.")
@click.option("--storage", "storages", default=STORAGES, multiple=True, type=click.Choice(STORAGES))
@click.option("--jobs", default=2, type=click.IntRange(1), help="Seeds that run at once.")
def main(seeds, turns, kills, storages, jobs):
    """Compares each turn of random graphs, served and killed, with the bare graph's."""
    seeds, began = range(seeds[0], seeds[1] + 1), time.monotonic()
    failed, tried = 0, Counter()
    with ExitStack() as stack:
        urls = [
            stack.enter_context(PostgresServer()).url() if storage == "postgres" else None
            for storage in storages
        ]
        run = partial(run_seed, length=turns, kills=kills, database_urls=urls)
        gc.freeze()  # or each fork copies the memory that the collector looks at
        pool = stack.enter_context(ProcessPoolExecutor(jobs, get_context("fork")))
        for problems, its_tried in pool.map(run, seeds):
            for problem in problems:
                print(problem, flush=True)
            failed, tried = failed + bool(problems), tried + its_tried
    turns, runs, kills, _ = (tried.pop(kind, 0) for kind in ("turn", "began", "killed", "stored"))
    print("Seeds with:", ", ".join(f"{name} {number}" for name, number in sorted(tried.items())))
    print(
        f"{len(seeds)} seeds in {time.monotonic() - began:.0f} s: {turns} turns, "
        f"{runs} runs of nodes, {kills} kills, {failed} seeds differ"
    )
    sys.exit(bool(failed))


main()
