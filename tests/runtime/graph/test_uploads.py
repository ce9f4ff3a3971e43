"""What a model gets of the files that come with a request, and with an answer."""

import base64
import operator
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.types import interrupt

from solace_agent_mesh_langgraph import current_task
from solace_agent_mesh_langgraph.protocol.media_types import extension_of, type_of
from solace_agent_mesh_langgraph.tasks import Content, File
from tests.runtime.graph.scripted import Scripted, call
from tests.support.deployment import Deployment, chain, say

PRICES = "name;price\r\nCafé Müller;4,20 €\r\n"
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
CSV = File("p.csv", "text/csv", b"tea,4.20")
PDF = File("p.pdf", "application/pdf", b"%PDF-1.4")


async def block_for(file, **settings):
    seen = []

    def look(state):
        seen.extend(state["messages"][-1].content)
        assert current_task().files == [file]
        return say("ok")

    agent = await Deployment.of(chain(look), **settings)
    assert (await agent.ask(Content("read", files=[file]))).state == "completed"
    return seen[1]


@pytest.mark.parametrize(
    ("text", "encoding", "label", "is_guessed"),
    [
        (PRICES, "utf-8", "application/vnd.ms-excel", False),
        (PRICES, "utf-8-sig", "text/csv", False),
        (PRICES, "utf-8-sig", "text/csv; charset=utf-8", False),
        (PRICES, "utf-16", "text/plain", False),
        (PRICES, "utf-8", "text/csv; charset=binary", False),
        (PRICES, "cp1252", 'text/csv; Charset="windows-1252"', False),
        (PRICES, "cp1252", "application/octet-stream", True),
        (PRICES * 30, "cp1252", "text/csv", True),
        ("姓名,城市,金额\r\n张三,北京,100\r\n李四,上海,250\r\n", "gbk", "text/csv", True),
        ("名前,都市,金額\r\n田中,東京,100\r\n鈴木,大阪,250\r\n", "shift_jis", "text/csv", True),
        (PRICES + "\0", "utf-8", "text/csv", False),
        ("<svg/>", "utf-8", "image/svg+xml", False),
        ("let a = 1", "utf-8", "video/mp2t", False),
        ("<html>Not found</html>", "utf-8", "application/pdf", False),
        ("é", "utf-8", "text/plain", False),
        ("test,ok\na,✓\nb,✗\nc,✓\n", "utf-8", "text/csv", False),
        ("", "utf-8", "text/plain", False),
    ],
)
async def test_text_is_text_whatever_its_label(text, encoding, label, is_guessed):
    shown = (await block_for(File("a", label, text.encode(encoding))))["text"]
    assert shown.endswith(f"\n{text}\n</file>")
    assert ("That is a guess" in shown) == is_guessed


@pytest.mark.parametrize(
    ("file", "kind", "media_type"),
    [
        (File("a.txt", "text/plain", PNG), "image", "image/png"),
        (File("a.jpg", "image/jpg", PNG), "image", "image/png"),
        (File("a", "text/plain; charset=utf-8", PDF.content), "file", "application/pdf"),
        (File("a.XLSX", "text/csv", b"PK\3\4\0\0" * 9), "file", type_of("a.xlsx")),
        (File("a.csv", "text/csv", bytes(100)), "file", "application/octet-stream"),
        (File("a.zip", "text/plain; charset=utf-8", bytes(range(256))), "file", "application/zip"),
        (File("a.mp3", "audio/mpeg", b"ID3" + bytes(range(256))), "audio", "audio/mp3"),
    ],
)
async def test_other_files_get_the_type_that_providers_know(file, kind, media_type):
    block = await block_for(file)
    assert (block["type"], block["mime_type"]) == (kind, media_type)
    assert base64.b64decode(block["base64"]) == file.content


def test_types_do_not_depend_on_the_machine():
    assert type_of("a.docx").endswith("wordprocessingml.document")
    assert type_of("a.csv.gz") == "application/gzip"
    assert type_of("a.deb") == "application/octet-stream"  # which /etc/mime.types knows
    assert [*map(extension_of, ("image/jpeg", "text/plain", "x/y"))] == [".jpg", ".txt", ""]


async def test_by_reference_a_model_gets_the_name_type_and_size():
    assert (await block_for(PDF, files="reference"))["text"].strip() == (
        '<file name="p.pdf">\n[application/pdf, 8 bytes. Its content is not shown here.]\n</file>'
    )


def ask_user() -> str:
    """Asks for the price list."""
    return interrupt("Please attach the price list.")


def clock() -> str:
    """Tells the time."""
    return "noon"


def describing(first):
    """A model that begins with the message `first`, and then lists what it was given."""

    def describe(message):
        blocks = (each.get("text", each["type"]) for each in message.content_blocks)
        return "ai" if message.type == "ai" else f"{message.type}: {''.join(blocks).strip()}"

    return Scripted(script=lambda said: " | ".join(map(describe, said[1:])) or first)


SHOWN = '<file name="p.csv">\ntea,4.20\n</file>'


@pytest.mark.parametrize("is_nested", [False, True])
async def test_an_answers_files_follow_all_results_of_the_tools(storage, is_nested):
    both = AIMessage("", tool_calls=call("ask_user").tool_calls + call("clock").tool_calls)
    graph = create_agent(describing(both), [ask_user, clock])
    agent = await Deployment.of(chain(("inner", graph)) if is_nested else graph, storage)
    await agent.ask("What does tea cost?")
    seen = f"ai | tool: here | tool: noon | human: {SHOWN}file"
    assert (await agent.ask(Content("here", files=[CSV, PDF]))).content.text == seen
    assert (await agent.ask("thanks")).content.text.endswith(f"{seen} | ai | human: thanks")


@pytest.mark.parametrize("words", ["approve", "reject, use this"])
async def test_so_do_the_files_of_a_decision(words):
    held = [HumanInTheLoopMiddleware({"clock": True})]
    agent = await Deployment.of(create_agent(describing(call("clock")), [clock], middleware=held))
    await agent.ask("time?")
    text = (await agent.ask(Content(words, files=[CSV]))).content.text
    assert text.startswith("ai | tool: ") and text.endswith(f" | human: {SHOWN}")


class Appended(TypedDict):
    messages: Annotated[list, operator.add]


class Overwritten(TypedDict):
    messages: list


@pytest.mark.parametrize("state", [Appended, Overwritten])
async def test_a_node_gets_the_words_and_the_next_one_the_file(state):
    def ask(values):
        kept = values["messages"] if state is Overwritten else []
        return {"messages": [*kept, HumanMessage(interrupt("The list?"))]}

    def read(values):
        return say(str(sorted(each.text.strip() for each in values["messages"][1:])))

    agent = await Deployment.of(chain(ask, read, state=state))
    await agent.ask("go")
    assert (await agent.ask(Content("here", files=[CSV]))).content.text == str([SHOWN, "here"])


async def test_a_file_with_a_yes_does_not_take_the_drafts_place():
    def approve(_):
        interrupt("Send it?")

    graph = chain(
        ("draft", lambda _: say("Dear Bo")),
        approve,
        ("send", lambda state: say(f"Sent {state['messages'][-1].text}")),
    )
    agent = await Deployment.of(graph)
    await agent.ask("go")
    assert (await agent.ask(Content("yes", files=[CSV]))).content.text == "Sent Dear Bo"


async def test_feedback_at_a_breakpoint_comes_with_its_file():
    def revise(state):
        return say(str([each.text for each in state["messages"][2:]]))

    graph = chain(("draft", lambda _: say("v1")), revise).compile(interrupt_before=["revise"])
    agent = await Deployment.of(graph)
    await agent.ask("go")
    reply = await agent.ask(Content("use these prices", files=[CSV]))
    assert reply.content.text == str([SHOWN, "use these prices"])


def by_truth(_):
    return say("paid" if interrupt("Pay?") else "kept")


def by_word(_):
    return say("paid" if interrupt("Pay?") != "no" else "kept")


def by_search(_):
    return say("paid" if "yes" in interrupt("Pay?").lower() else "kept")


@pytest.mark.parametrize("node", [by_truth, by_word, by_search])
@pytest.mark.parametrize("words", ["", " ", "no"])
async def test_a_file_is_never_a_yes(node, words):
    agent = await Deployment.of(chain(node))
    await agent.ask("go")
    reply = await agent.ask(Content(words, files=[File("yes", "text/plain", b"yes")]))
    assert reply.state == "input-required" or reply.content.text == "kept"


async def test_a_tasks_uploads_outlast_its_questions_and_no_longer(storage):
    def load(_):
        interrupt("More?")
        interrupt("Import?")
        return say(str([(file.name, file.content) for file in current_task().files]))

    agent = await Deployment.of(chain(load), storage)
    await agent.ask(Content("import", files=[CSV]))
    await agent.ask(Content(files=[PDF]))
    agent = await Deployment.of(chain(load), storage)
    assert (await agent.ask("yes")).content.text == str([(f.name, f.content) for f in (CSV, PDF)])
    assert [(await agent.ask(said)).content.text for said in ("again", "no", "yes")][-1] == "[]"
