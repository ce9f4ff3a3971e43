"""The many ways in which people write a graph, each on the engine with no transport."""

import operator
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, AnyMessage, ChatMessage, RemoveMessage
from langchain_core.tools import tool
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode
from langgraph.pregel.remote import RemoteGraph
from langgraph.runtime import Runtime
from langgraph.types import interrupt
from pydantic import BaseModel

from solace_agent_mesh_langgraph.tasks import Content, File
from tests.support.deployment import Deployment


async def converse(graph, *messages):
    """Gives each turn's data, or else its text, having checked that the text streamed once."""
    deployment, answers = await Deployment.of(graph), []
    for said in messages:
        outcome = await deployment.ask(said)
        reply = outcome.content
        assert outcome.state == "failed" or deployment.streamed == reply.text
        answers.append(reply.data[0] if reply.data else reply.text)
    return answers


def line(state, *nodes, **options):
    named = [(f"node{number}", node) for number, node in enumerate(nodes)]
    return StateGraph(state, **options).add_sequence(named).add_edge(START, "node0")


def saying(message):
    return lambda state: {"messages": [message]}


class Replaced(TypedDict):
    messages: list


class Dicts(TypedDict):
    messages: Annotated[list[dict], operator.add]


async def test_messages_with_no_reducer_are_remembered():
    def count(state):
        return {"messages": [*state["messages"], AIMessage(str(len(state["messages"])))]}

    assert await converse(line(Replaced, count), "a", "b") == ["1", "3"]


async def test_dict_messages_arrive_as_dicts_and_silence_is_not_an_old_answer():
    def shout(state):
        said = state["messages"][-1]["content"]
        return {"messages": [{"role": "assistant", "content": said.upper()}] if said else []}

    first, second, third = await converse(line(Dicts, shout), "a", "b", "")
    assert (first, second) == ("A", "B") and "without an answer" in third


async def test_messages_may_be_strings_or_the_graphs_own_records():
    class Strings(TypedDict):
        messages: Annotated[list[str], operator.add]

    def shout(state):
        return {"messages": [state["messages"][-1].upper()]}

    logs = line(Dicts, saying({"step": 1}), saying(7), saying(("ai", "Done")))
    assert await converse(line(Strings, shout), "a", "b") == ["A", "B"]
    assert await converse(logs, "a", "b") == ["Done", "Done"]


@pytest.mark.parametrize(
    ("question", "got"), [("Pass 'true' to go on.", True), ("Is it true?", "true")]
)
async def test_true_is_a_bool_only_where_the_question_quotes_it(question, got):
    graph = line(MessagesState, lambda _: {"messages": [AIMessage(repr(interrupt(question)))]})
    assert await converse(graph, "go", "true") == [question, repr(got)]


async def test_the_same_answer_twice_is_still_an_answer():
    def trim(state):
        return {"messages": [*(RemoveMessage(m.id) for m in state["messages"]), AIMessage("Saved")]}

    replace = line(Replaced, lambda state: {"messages": [AIMessage("Saved")]})
    for graph in (line(MessagesState, trim), replace):
        assert await converse(graph, "a", "b") == ["Saved", "Saved"]


async def test_a_chat_message_or_a_direct_tool_can_answer():
    @tool(return_direct=True)
    def weather() -> str:
        """Forecasts."""
        return "Sunny"

    call = AIMessage("", tool_calls=[{"name": "weather", "args": {}, "id": "1"}])
    chat = saying(ChatMessage("Hi", role="assistant"))
    assert await converse(line(MessagesState, saying(call), ToolNode([weather])), "?") == ["Sunny"]
    assert await converse(line(MessagesState, chat), "?") == ["Hi"]


async def test_an_answer_that_extends_the_models_text_streams_only_the_rest():
    async def cite(state):
        answer = await GenericFakeChatModel(messages=iter(["It is so."])).ainvoke("?")
        return {"messages": [AIMessage(f"{answer.text}\nSource: me")]}

    assert await converse(line(MessagesState, cite), "?") == ["It is so.\nSource: me"]


async def test_watching_a_tool_does_not_use_up_its_result():
    @tool
    def numbers():
        """Counts."""
        return {"all": iter([1, 2])}

    graph = line(MessagesState, lambda _: saying(AIMessage(str([*numbers.invoke({})["all"]])))(_))
    assert await converse(graph, "?") == ["[1, 2]"]


async def test_a_draft_goes_out_with_its_question_and_a_file_can_answer():
    def send(state):
        return {"messages": [AIMessage(f"Sent {interrupt('Attach what?')}")]}

    graph = line(MessagesState, saying(AIMessage("Dear Bob")), send)
    upload = Content(files=[File("cv.pdf", content=b"")])
    assert await converse(graph, "go", upload) == [
        "Dear Bob\n\nAttach what?",
        "Sent (See the attached file.)",
    ]


async def test_a_structured_response_belongs_to_its_turn():
    class State(MessagesState):
        structured_response: dict

    def node(state):
        if state["messages"][-1].text == "data":
            return {"structured_response": {"n": 1}}
        return {"messages": [AIMessage(interrupt("Then?"))]}

    answers = await converse(line(State, node), "data", "data", "ask", "text")
    assert answers == [{"n": 1}, {"n": 1}, "Then?", "text"]


async def test_a_request_inherits_no_value():
    class Bill(BaseModel):
        amount: int
        discount: int = 0
        totals: Annotated[list[int], operator.add] = []

    graph = line(Bill, lambda bill: {"totals": [bill.amount - bill.discount]})
    _, second = await converse(graph, {"amount": 100, "discount": 30}, {"amount": 100})
    assert second == {"totals": [100]}


async def test_a_structured_graph_may_keep_messages_of_its_own():
    class Question(TypedDict):
        question: str

    class State(MessagesState):
        question: str
        answer: str

    graph = line(State, lambda _: {"answer": "42"}, input_schema=Question)
    assert await converse(graph, "why") == [{"answer": "42"}]


@pytest.mark.parametrize("declared", [True, False])
async def test_data_fills_a_key_beside_messages_only_if_the_input_declares_it(declared):
    class Input(MessagesState):
        language: str

    class State(Input):
        approved: bool

    def node(state):
        return {"messages": [AIMessage(f"{state.get('language')} {state.get('approved')}")]}

    graph = line(State, node, input_schema=Input if declared else None)
    answers = await converse(graph, {"language": "fr", "approved": True})
    assert answers == ["fr None" if declared else "None None"]


@pytest.mark.parametrize(
    ("fields", "key"),
    [
        ({"documents": list, "question": str, "query": str}, "question"),
        ({"research_topic": str | None, "notes": str}, "research_topic"),
        ({"essay": str, "notes": str}, "essay"),
        ({"user_input": str, "messages": list}, "user_input"),
        ({"messages": list, "query": str}, None),
    ],
)
async def test_text_goes_to_the_key_that_is_named_for_it(fields, key):
    seen = []
    await converse(line(TypedDict("State", fields), seen.append), "first", "second")
    filled = [{k: v for k, v in state.items() if k != "messages"} for state in seen]
    assert filled == [{key: said} if key else {} for said in ("first", "second")]


async def test_text_is_refused_where_it_cannot_be_all_of_the_input():
    @dataclass
    class Input:
        topic: str
        fields: dict

    unnamed = line(TypedDict("Order", {"count": int, "city": str}), print)
    for graph in (unnamed, line(TypedDict("State", {}), print, input_schema=Input)):
        [refusal] = await converse(graph, "tea")
        assert "takes a JSON object with the fields" in refusal


async def test_a_key_takes_what_its_reducer_does():
    def add(held: list[int], new: list[int] | str):
        return held + ([len(new)] if isinstance(new, str) else new)

    graph = line(TypedDict("State", {"sizes": Annotated[list[int], add]}), lambda _: {"sizes": [0]})
    assert await converse(graph, "four", {"sizes": [1]}) == [{"sizes": [4, 0]}, {"sizes": [1, 0]}]


async def test_a_chat_may_have_a_name_of_its_own():
    class State(TypedDict):
        history: Annotated[list[AnyMessage], add_messages]

    graph = line(State, lambda state: {"history": [AIMessage(str(len(state["history"])))]})
    deployment = await Deployment.of(graph)
    assert [(await deployment.ask(said)).content.text for said in "ab"] == ["1", "3"]


async def test_a_context_schema_gets_its_defaults_and_the_user():
    @dataclass
    class Context:
        user_id: str
        model: str = "small"

    def node(state, runtime: Runtime[Context]):
        return {"messages": [AIMessage(f"{runtime.context.user_id} {runtime.context.model}")]}

    assert await converse(line(MessagesState, node, context_schema=Context), "?") == ["ada small"]


async def test_entrypoints():
    class Order(BaseModel):
        count: int

    @entrypoint()
    def essay(topic: str):
        return f"On {topic}"

    @entrypoint()
    def double(order: Order):
        return {"twice": order.count * 2}

    @entrypoint()
    def chat(messages: list[AnyMessage], *, previous=None):
        history = add_messages(previous or [], messages)
        return add_messages(history, [AIMessage(str(len(history)))])

    @entrypoint()
    def shout(inputs: dict[str, list[AnyMessage]]):
        return {"messages": [AIMessage(inputs["messages"][-1].text.upper())]}

    assert await converse(shout, "a", "b") == ["A", "B"]
    assert await converse(essay, "42") == ["On 42"]
    assert await converse(chat, "a", "b") == ["1", "3"]
    good, bad = await converse(double, {"count": 2}, {"count": "x"})
    assert good == {"twice": 4} and "count:" in bad


async def test_a_graph_may_have_a_node_that_runs_on_another_server():
    graph = line(MessagesState, saying(AIMessage("Answered here.")))
    graph.add_node("far", RemoteGraph("other", client=object(), sync_client=object()))
    agent = await Deployment.of(graph)
    assert (await agent.ask("hi")).content.text == "Answered here."
