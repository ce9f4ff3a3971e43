import base64
from pathlib import Path

import pytest

from solace_agent_mesh_langgraph.engine.current import Task, running_task
from solace_agent_mesh_langgraph.tasks import File

SALES = (Path(__file__).parents[2] / "examples/csv_report/sales.csv").read_text()


@pytest.fixture
async def upload(example):
    graph = await example("csv_report")

    def upload(content, name="sales.csv"):
        """The status lines, the answer's text, and its files by name."""
        task = Task("task", "chat", "message", "user", {}, "", [], [File(name, content=content)])
        token = running_task.set(task)
        statuses = list(graph.stream({"messages": ["Summarise"]}, stream_mode="custom"))
        running_task.reset(token)
        text, *blocks = graph.get_state(graph.config).values["messages"][-1].content
        files = {b["extras"]["filename"]: base64.b64decode(b["base64"]).decode() for b in blocks}
        return statuses, text["text"], files

    return upload


@pytest.mark.parametrize(
    "saved",
    [
        SALES,
        "\ufeff" + SALES.replace("\n", "\r\n"),
        SALES.replace(",", ";"),
        SALES.replace(",", "\t"),
        "\n" + SALES.replace(",", " , ") + ",,\n\n",
    ],
)
def test_the_summary_comes_as_a_table_and_a_file(upload, saved):
    statuses, text, files = upload(saved.encode())
    assert statuses == ["Reading sales.csv"]
    assert text.startswith("sales.csv has 4 rows.")
    assert "| units | 3 | 3 | 3 | 12 | 22 |" in text
    assert files["sales-summary.csv"].splitlines() == [
        "column,filled,distinct,min,max,sum",
        "region,4,3,,,",
        "units,3,3,3,12,22",
        "revenue,4,4,99.95,1440.50,2740.70",
    ]


def test_doubtful_numbers_and_formulas_stay_text(upload):
    _, _, files = upload(b'=A1\n"1,234"\n')
    assert files["sales-summary.csv"].splitlines()[1] == "'=A1,1,1,,,"


@pytest.mark.parametrize(
    ("content", "name", "reason"),
    [
        (b"a,b\n1,2\n3\n", "a.csv", "line 3 has 1 cells, and the header 2"),
        (b"Sales\n" + SALES.encode(), "a.csv", "Put the header first"),
        ("café".encode("cp1252"), "a.csv", "not UTF-8"),
        (b"\n", "a.csv", "it is empty"),
        (b"%PDF", "a.pdf", "Attach a CSV file"),
    ],
)
def test_an_unreadable_file_is_explained(upload, content, name, reason):
    _, text, files = upload(content, name)
    assert reason in text
    assert not files
