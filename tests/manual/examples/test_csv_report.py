import pytest

from solace_agent_mesh_langgraph.engine.channel import Status
from solace_agent_mesh_langgraph.tasks import Content, File
from tests.support import ROOT
from tests.support.deployment import Deployment, Listener

SALES = (ROOT / "examples/csv_report/sales.csv").read_text()


class Watcher(Listener):
    statuses = ()

    def emit(self, event):
        self.statuses += (event.text,) if isinstance(event, Status) else ()


@pytest.fixture
async def upload(example):
    agent = await Deployment.of(await example("csv_report"))

    async def upload(content, name="sales.csv"):
        """The status lines, the answer's text, and its files by name."""
        watcher = Watcher()
        reply = await agent.ask(Content("Summarise", files=[File(name, content=content)]), watcher)
        files = {file.name: file.content.decode() for file in reply.content.files}
        return watcher.statuses, reply.content.text, files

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
async def test_the_summary_comes_as_a_table_and_a_file(upload, saved):
    statuses, text, files = await upload(saved.encode())
    assert "Reading sales.csv" in statuses
    assert text.startswith("sales.csv has 4 rows.")
    assert "| units | 3 | 3 | 3 | 12 | 22 |" in text
    assert files["sales-summary.csv"].splitlines() == [
        "column,filled,distinct,min,max,sum",
        "region,4,3,,,",
        "units,3,3,3,12,22",
        "revenue,4,4,99.95,1440.50,2740.70",
    ]


async def test_doubtful_numbers_and_formulas_stay_text(upload):
    _, _, files = await upload(b'=A1\n"1,234"\n')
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
async def test_an_unreadable_file_is_explained(upload, content, name, reason):
    _, text, files = await upload(content, name)
    assert reason in text
    assert not files
