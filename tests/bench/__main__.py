"""Measures the runtime beside the bare graph and a2a-adapter, and prints a Markdown table."""

import argparse
import asyncio
from pathlib import Path
from types import SimpleNamespace

from tests.support.broker import BrokerProcess
from tests.support.postgres import PostgresServer

from .chart import draw
from .measures import MEASURES


def line(row):
    figures = [f"{value:.3g} {row.unit}" for value in (row.ours, row.other)]
    target = ""
    if row.target:
        target = f"{'≥' if row.at_least else '≤'} {row.target}{'' if row.met else ', **missed**'}"
    return "| " + " | ".join([row.name, *figures, f"{row.ratio:.2f}", target]) + " |"


async def main(lab, names, chart):
    print("| Measure | Measured | Against | Ratio | Target |\n|---|--:|--:|--:|---|")
    rows = []
    for name in names:
        async for row in MEASURES[name](lab):
            rows.append(row)
            print(line(row), flush=True)
    if chart:
        chart.write_text(draw(rows))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=list(MEASURES), default=list(MEASURES))
parser.add_argument("--rounds", type=int, default=9)
parser.add_argument("--chart", type=Path, help="where to write an SVG chart")
options = parser.parse_args()
with BrokerProcess() as broker, PostgresServer() as postgres:
    lab = SimpleNamespace(broker=broker.url, postgres=postgres, rounds=options.rounds)
    asyncio.run(main(lab, options.only, options.chart))
