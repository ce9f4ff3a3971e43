"""The long fault test: `python -m tests.faults.chaos`."""

import asyncio
import random
import sys
import time
from pathlib import Path
from statistics import median

import click

from .embedded import Embedded
from .faults import draw_faults
from .replicas import Replicas
from .trial import run_trial

# From the third fifth of the run to the last. Before that, the cache of checkpoints fills up.
FLAT_MB = 10


def is_flat(samples):
    fifths = [
        median(samples[len(samples) * n // 5 : len(samples) * (n + 1) // 5]) for n in range(5)
    ]
    is_flat = fifths[4] - fifths[2] <= FLAT_MB
    sizes = ", ".join(f"{size:.0f}" for size in fifths)
    print(f"Memory {'is flat' if is_flat else 'GROWS'}: {sizes} MB in each fifth of the run")
    return is_flat


@click.command(context_settings={"show_default": True})
@click.option("--embedded", is_flag=True, help="One agent with the defaults, not three replicas.")
@click.option("--seed", default=1, help="Fixes the faults, though not what they interrupt.")
@click.option("--requests", default=5000, type=click.IntRange(24))
@click.option("--faults", "count", default=60, type=click.IntRange(1))
@click.option(
    "--interval",
    default=2.0,
    help="Mean seconds between faults. With --embedded it only scales freezes and cuts.",
)
@click.option("--acknowledge-early", is_flag=True, help="Break the agent, to see the test fail.")
@click.option("--logs", type=click.Path(path_type=Path), help="A file for the agents' logs.")
def main(embedded, seed, requests, count, interval, acknowledge_early, logs):
    """Sends requests to an agent under faults, and checks every outcome and history."""
    form, began = Embedded if embedded else Replicas, time.monotonic()
    faults = draw_faults(random.Random(seed), form.KINDS, count, interval)
    print(f"Seed {seed}: {requests} requests under {count} faults")
    found = asyncio.run(run_trial(form, requests, faults, acknowledge_early=acknowledge_early))
    if logs:
        logs.write_text("\n".join(found.logs))
    for problem in found.problems:
        print(problem)
    print(
        f"{found.messages} messages in {time.monotonic() - began:.0f} s, with {found.mix}, "
        f"{found.faults_under_load} before the last reply, "
        f"{found.repeated_steps} steps in progress run again, "
        f"{found.repeated_replies} replies repeated, {found.repeated_cancels} cancels sent again, "
        f"{len(found.problems)} problems"
    )
    grows = not embedded and not is_flat(found.memory_mb)
    sys.exit(bool(found.problems) or grows)


main()
