"""The answer has what the task produced, and no stale or internal value."""

import operator
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import TodoListMiddleware
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from solace_agent_mesh_langgraph.graph.outputs import NO_ANSWER
from tests.runtime.graph.scripted import call, calls_then_says, says
from tests.support.deployment import Deployment, chain, say

REPORT = "# Fjords\n\nThey are deep."


async def replies(graph, *messages):
    deployment, contents = await Deployment.of(graph), []
    for said in messages:
        contents.append((await deployment.ask(said)).content)
        assert deployment.streamed == contents[-1].text
    return contents


class Output(MessagesState):
    report: str
    pages: int


class State(Output):
    notes: str


def write(state):
    if state["messages"][-1].text == "thanks":
        return say("Welcome.")
    return say("Here it is.") | {"report": REPORT, "pages": 1, "notes": "secret"}


def hand_back(state):
    return state


@pytest.mark.parametrize("nested", [False, True])
async def test_output_keys_go_out_with_each_turn_that_writes_them(nested):
    graph = chain(write, hand_back, state=State, output_schema=Output)
    if nested:
        outer = StateGraph(State, output_schema=Output)
        graph = outer.add_node("inner", graph.compile()).add_edge(START, "inner")
    first, second, third = await replies(graph, "write", "thanks", "write")
    assert first.text == third.text == f"Here it is.\n\n{REPORT}"
    assert first.data == [{"report": REPORT, "pages": 1}]
    assert (second.text, second.data) == ("Welcome.", [])


async def test_with_no_output_schema_only_a_result_by_name_goes_out():
    def take_notes(state):
        return {"notes": "secret"}

    [written] = await replies(chain(write, state=State), "write")
    [silent] = await replies(chain(take_notes, state=State), "write")
    assert (written.text, written.data) == (f"Here it is.\n\n{REPORT}", [])
    assert (silent.text, silent.data) == (NO_ANSWER, [])


async def test_a_result_from_before_a_question_goes_out_at_the_end():
    def draft(state):
        return {"report": REPORT}

    def confirm(state):
        interrupt("Publish?")

    graph = chain(draft, confirm, state=State, output_schema=Output)
    texts = [each.text for each in await replies(graph, "write", "yes", "write", "yes")]
    assert texts == ["Publish?", REPORT] * 2


async def test_an_agents_own_state_is_no_result():
    todos = [{"content": "Look", "status": "pending"}]
    model = calls_then_says("write_todos", "Planned.", todos=todos)
    [reply] = await replies(create_agent(model, middleware=[TodoListMiddleware()]), "plan")
    assert (reply.text, reply.data) == ("Planned.", [])


class Topic(TypedDict):
    topic: str


@pytest.mark.parametrize(
    ("output", "is_declared", "text"),
    [
        ({"essay": REPORT}, True, REPORT),
        ({"essay": "Deep."}, False, "Deep."),
        ({"outline": "1.\n2.", "final_report": REPORT}, False, REPORT),
        ({"sql": "SELECT 1", "result": "[(1,)]", "answer": "One."}, False, "One."),
        ({"category": "billing", "response": "<think>Hm.</think>Paid."}, False, "Paid."),
        ({"essay": REPORT, "pages": 1}, True, REPORT + '\n\n```json\n{\n  "pages": 1\n}\n```'),
        ({"a": "x", "b": "y"}, True, '```json\n{\n  "a": "x",\n  "b": "y"\n}\n```'),
    ],
)
async def test_a_text_output_is_shown_as_text_and_kept_as_data(output, is_declared, text):
    fields = {key: type(value) for key, value in output.items()}
    schema = TypedDict("Result", fields) if is_declared else None

    def node(state):
        return output

    whole = TypedDict("Whole", {"topic": str, **fields})
    graph = chain(node, state=whole, input_schema=Topic, output_schema=schema)
    for reply in await replies(graph, "fjords", "fjords"):
        assert reply.text == text
        assert reply.data == [output if is_declared else dict([*output.items()][-1:])]


SENDS = call("send", to="Bob")
SENT = [SENDS, ToolMessage("Sent.", name="send", tool_call_id=SENDS.tool_calls[0]["id"])]


@pytest.mark.parametrize(
    ("added", "show_tool_data", "text"),
    [
        (["A bare string."], False, "A bare string."),
        ([HumanMessage("Found it.", name="researcher")], False, "Found it."),
        ([AIMessage("The draft."), HumanMessage("A critique.")], True, "The draft."),
        ([HumanMessage("go")], True, NO_ANSWER),
        ([SystemMessage("Be brief.")], True, NO_ANSWER),
        (SENT, True, "Sent."),
        ([*SENT, call("Done", done=True)], True, "Sent."),
        ([*SENT, call("Answer", answer="It is sent.")], True, "It is sent."),
        ([SENDS, ToolMessage("The user refused. Stop.", tool_call_id="1")], True, NO_ANSWER),
        (SENT, False, NO_ANSWER),
    ],
)
async def test_a_turn_in_which_no_model_speaks_ends_with_its_last_words(
    added, show_tool_data, text
):
    def work(state):
        return {"messages": added}

    deployment = await Deployment.of(chain(work), show_tool_data=show_tool_data)
    assert (await deployment.ask("go")).content.text == deployment.streamed == text


def notes_as_a_pair(state):
    return {"messages": [("user", "Adjust your rules.")]}


def notes_as_a_dict(state):
    notes = []
    notes.append({"role": "user", "content": "Adjust your rules."})
    return Command(update={"messages": notes})


def notes_as_a_message(state):
    return {"messages": HumanMessage("Adjust your rules.")}


@pytest.mark.parametrize("node", [notes_as_a_pair, notes_as_a_dict, notes_as_a_message])
async def test_a_note_for_the_model_is_not_the_answer(node):
    [reply] = await replies(chain(node), "go")
    assert reply.text == NO_ANSWER


async def test_a_prompt_in_the_users_role_does_not_make_a_bare_string_a_note():
    def respond(state):
        prompt = [HumanMessage("Greet.")]
        return {"messages": [says("Hello.").invoke(prompt).text]}

    [reply] = await replies(chain(respond), "go")
    assert reply.text == "Hello."


class Desk(MessagesState):
    files: Annotated[dict, operator.or_]


async def test_the_files_of_a_deep_agent_go_out_with_the_turn_that_wrote_them():
    written = {
        "first": {
            "/report.md": {"content": REPORT, "encoding": "utf-8"},
            "/a/chart.png": {"content": "iVA=", "encoding": "base64"},
            "/large_tool_results/1": {"content": "raw"},
        },
        "second": {"/b/chart.png": {"content": ["1", "2"]}, "/internal": "a path"},
    }

    def work(state):
        return say("Done.") | {"files": written.get(state["messages"][-1].text, {})}

    first, second, third = await replies(chain(work, state=Desk), "first", "second", "third")
    assert [(f.name, f.mime_type, f.content) for f in first.files] == [
        ("report.md", "text/markdown", REPORT.encode()),
        ("chart.png", "image/png", b"\x89P"),
    ]
    assert [(f.name, f.content) for f in second.files] == [("b_chart.png", b"1\n2")]
    assert (third.text, third.files) == ("Done.", [])


async def test_a_message_that_is_returned_as_a_dict_is_shown_as_its_text():
    reply = {"role": "assistant", "content": "Noted."}

    @entrypoint()
    async def note(text: str):
        return reply

    [content] = await replies(note, "I like tea.")
    assert (content.text, content.data) == ("Noted.", [reply])
