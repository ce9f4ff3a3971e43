"""Summarises uploaded CSV files, and returns each summary as a file too."""

import csv
import io
import re
from decimal import Decimal
from pathlib import PurePath

from langchain_core.messages import AIMessage
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph

from solace_agent_mesh_langgraph import current_task, send_file

HEADINGS = ["column", "filled", "distinct", "min", "max", "sum"]
NUMBER = re.compile(r"[-+]?\d{1,15}(\.\d{1,10})?")


def report(state: MessagesState):
    texts = []
    for upload in current_task().files:
        if upload.content is None or not upload.name.lower().endswith((".csv", ".tsv")):
            continue
        get_stream_writer()(f"Reading {upload.name}")
        try:
            header, *rows = read(upload.content)
        except (ValueError, csv.Error) as error:
            texts.append(f"I cannot read {upload.name}: {error}")
            continue
        summary = [HEADINGS, *map(summarize, zip(header, *rows, strict=True))]
        texts.append(f"{upload.name} has {len(rows)} rows.\n\n{as_markdown(summary)}")
        send_file(f"{PurePath(upload.name).stem}-summary.csv", as_csv(summary))
    text = "\n\n".join(texts) or "Attach a CSV file, and I will summarise its columns."
    return {"messages": [AIMessage(text)]}


def read(content: bytes) -> list[list[str]]:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeError:
        raise ValueError('it is not UTF-8. Save it as "CSV UTF-8".') from None

    def reader(delimiter: str):
        lines = io.StringIO(text, newline="")
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)

    def width(delimiter: str) -> int:
        return len(next(filter(None, reader(delimiter)), []))

    rows, source = [], reader(max(",;\t|", key=width))
    for cells in source:
        if any(row := [cell.strip() for cell in cells]):
            if rows and len(row) != len(rows[0]):
                raise ValueError(
                    f"line {source.line_num} has {len(row)} cells, and the header {len(rows[0])}. "
                    "Put the header first, and give every line as many cells."
                )
            rows.append(row)
    if not rows:
        raise ValueError("it is empty.")
    return rows


def summarize(column: tuple[str, ...]) -> list[object]:
    name, *cells = column
    filled = [cell for cell in cells if cell]
    counts = [name, len(filled), len(set(filled))]
    # 1,234 is a thousand to some and one to others, so only plain numbers are added up.
    if not filled or not all(map(NUMBER.fullmatch, filled)):
        return [*counts, "", "", ""]
    numbers = [Decimal(cell) for cell in filled]
    return [*counts, min(numbers), max(numbers), sum(numbers)]


def as_markdown(table: list[list[object]]) -> str:
    rows = [[" ".join(str(cell).replace("|", r"\|").split()) for cell in row] for row in table]
    rows.insert(1, ["---"] * len(HEADINGS))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def as_csv(table: list[list[object]]) -> str:
    output = io.StringIO()
    for column, *figures in table:
        # A spreadsheet would run a name such as =A1 as a formula.
        csv.writer(output).writerow([re.sub(r"^(?=[-=+@])", "'", column), *figures])
    return output.getvalue()


graph = StateGraph(MessagesState).add_node(report).add_edge(START, "report").compile()
