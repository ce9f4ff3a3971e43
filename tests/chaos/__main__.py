"""The long fault test: `python -m tests.chaos`."""

import asyncio
import random
import sys
import time
from collections import Counter
from pathlib import Path

import click

from .faults import draw_faults
from .trial import run_trial


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=1, help="Fixes the faults, though not what they interrupt.")
@click.option("--orders", default=2000, type=click.IntRange(4))
@click.option("--faults", "count", default=60, type=click.IntRange(1))
@click.option("--interval", default=4.0, help="Mean seconds between faults.")
@click.option("--acknowledge-early", is_flag=True, help="Break the agent, to see the test fail.")
@click.option("--logs", type=click.Path(path_type=Path), help="A file for the replicas' logs.")
def main(seed, orders, count, interval, acknowledge_early, logs):
    """Sends orders to three replicas under faults, and checks every outcome and history."""
    faults, began = draw_faults(random.Random(seed), count, interval), time.monotonic()
    print(f"Seed {seed}: {orders} orders under {dict(Counter(each.kind for each in faults))}")
    found = asyncio.run(run_trial(orders, faults, acknowledge_early=acknowledge_early))
    if logs:
        logs.write_text("\n".join(found.logs))
    for problem in found.problems:
        print(problem)
    print(
        f"{found.messages} messages in {time.monotonic() - began:.0f} s, "
        f"{found.repeated_steps} steps in progress run again, "
        f"{found.repeated_replies} replies repeated, {len(found.problems)} problems"
    )
    sys.exit(bool(found.problems))


main()
