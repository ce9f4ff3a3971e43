import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from a2a.types import Part
from a2a_adapter import BaseA2AAdapter, CallableAdapter, N8nAdapter
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.output_parsers import (
    CommaSeparatedListOutputParser,
    JsonOutputParser,
    StrOutputParser,
)
from langchain_core.prompts import ChatPromptTemplate, MessagesPlaceholder
from langchain_core.runnables import RunnableLambda, RunnablePassthrough
from langchain_core.runnables.history import RunnableWithMessageHistory
from langchain_openai import ChatOpenAI

from solace_agent_mesh_langgraph.agent.loading import build_agent
from solace_agent_mesh_langgraph.errors import SetupError
from tests.support.deployment import Deployment
from tests.support.openai_server import OpenAIServer

# For the thread "context-1". Adapters store their history under it, so it must never change.
ADAPTER_CONTEXT = "4f326cba-8b56-5605-85f4-3f5c98225a31"

HISTORY = [("user", "before"), ("ai", "noted")]


async def run(source, content="hi there"):
    """The streamed pieces and the final message, which must agree."""
    agent = await build_agent(source, None, "acme")
    pieces = []
    async for mode, event in agent.graph.astream(
        {"messages": [*HISTORY, ("user", content)]},
        {"configurable": {"thread_id": "context-1"}},
        stream_mode=["messages", "values"],
    ):
        if mode == "messages" and event[0].content:
            pieces.append(event[0])
        elif mode == "values":
            final = event["messages"][-1]
    await agent.resources.aclose()
    assert all(isinstance(piece, AIMessageChunk) and piece.id == final.id for piece in pieces)
    assert "".join(piece.text for piece in pieces) == final.text
    return [piece.text for piece in pieces], final


@pytest.fixture
def server():
    with OpenAIServer("one two") as server:
        yield server


@pytest.fixture
def model(server):
    return ChatOpenAI(model="test", base_url=server.base_url, api_key="key")


def shout(text):
    return asyncio.run(asyncio.sleep(0, text.upper()))  # fails on the serving loop


async def whisper(text, config):
    return f"{text} in {config['configurable']['thread_id']}"


def spell(text):
    yield from text.split()


async def spell_slowly(text):
    for word in text.split():
        yield word


class Parrot:
    async def __call__(self, text):
        return text


@pytest.mark.parametrize(
    ("source", "pieces"),
    [
        (shout, ["HI THERE"]),
        (whisper, ["hi there in context-1"]),
        (spell, ["hi", "there"]),
        (spell_slowly, ["hi", "there"]),
        (Parrot(), ["hi there"]),
        (lambda: spell, ["hi", "there"]),
        (lambda text: {"words": 2}, ['{"words":2}']),
        (lambda text: None, []),
        (RunnableLambda(str.title), ["Hi There"]),
    ],
)
async def test_a_function_answers(source, pieces):
    assert (await run(source))[0] == pieces


async def test_a_piece_goes_out_before_the_next_is_made():
    received = asyncio.Event()

    async def careful(text):
        yield "first"
        await asyncio.wait_for(received.wait(), 30)
        yield "second"

    agent = await build_agent(careful, None, "acme")
    pieces = []
    async for piece, _ in agent.graph.astream({"messages": ["hi"]}, stream_mode="messages"):
        pieces.append(piece.text)
        received.set()
    assert pieces == ["first", "second"]


async def test_text_blocks_reach_a_function_as_one_text():
    blocks = [{"type": "text", "text": "read"}, {"type": "text", "text": "<file>"}]
    assert (await run(Parrot(), blocks))[0] == ["read\n\n<file>"]


async def test_a_model_inside_a_function_stays_out_of_the_answer(model):
    async def count(text):
        return str(len((await model.ainvoke(text)).text))

    assert (await run(count))[0] == ["7"]


def prompt(*messages):
    return ChatPromptTemplate(messages)


@pytest.mark.parametrize(
    ("chain", "sent"),
    [
        (lambda model: model, ["before", "noted", "hi there"]),
        (lambda model: model.bind(seed=1) | StrOutputParser(), ["before", "noted", "hi there"]),
        (lambda model: model.with_fallbacks([model]), ["before", "noted", "hi there"]),
        (lambda model: prompt("On {topic}") | model | StrOutputParser(), ["On hi there"]),
        (
            lambda model: prompt(("placeholder", "{history}"), "Q: {input}") | model,
            ["before", "noted", "Q: hi there"],
        ),
        (
            lambda model: prompt(("system", "Be kind"), MessagesPlaceholder("messages")) | model,
            ["Be kind", "before", "noted", "hi there"],
        ),
    ],
)
async def test_a_runnable_gets_the_input_it_expects(server, model, chain, sent):
    assert (await run(chain(model)))[0] == ["one", " two"]
    assert [message["content"] for message in server.requests[0]["messages"]] == sent


async def test_parsed_output_is_answered_once_and_whole(server, model):
    server.reply = '{"a": "b c", "d": [1, 2]}'
    assert (await run(model | JsonOutputParser()))[0] == ['{"a":"b c","d":[1,2]}']


async def test_a_prompt_with_two_variables_is_refused(model):
    with pytest.raises(SetupError, match="needs: tone, topic"):
        await run(prompt("{topic} {tone}") | model)


async def test_the_callable_adapter():
    async def reply(inputs):
        return f"{inputs['message']} in {inputs['context_id']}"

    async def stream(inputs):
        yield inputs["message"]
        yield inputs["context_id"]

    adapter = CallableAdapter(reply, name="Parrot bot", description="Repeats.")
    card = (await build_agent(adapter, None, "acme")).card
    assert (card["name"], card["description"]) == ("Parrot_bot", "Repeats.")
    assert (await run(CallableAdapter(stream, streaming=True)))[0] == ["hi there", ADAPTER_CONTEXT]
    assert (await run(adapter))[0] == [f"hi there in {ADAPTER_CONTEXT}"]


async def test_an_adapter_gets_another_context_id_for_each_user():
    async def reply(inputs):
        return inputs["context_id"]

    deployment = await Deployment.of(CallableAdapter(reply))
    ids = [(await deployment.ask("hi", user=user)).content.text for user in ("ada", "eve", "ada")]
    assert ids[0] == ids[2] != ids[1]


async def test_the_n8n_adapter():
    posted = []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'[{"output": "from n8n"}]')

    with HTTPServer(("127.0.0.1", 0), Webhook) as webhook:
        threading.Thread(target=webhook.handle_request, daemon=True).start()
        pieces, _ = await run(N8nAdapter(f"http://127.0.0.1:{webhook.server_port}/webhook"))
    assert pieces == ["from n8n"]
    assert posted == [{"message": "hi there", "metadata": {"context_id": ADAPTER_CONTEXT}}]


async def test_an_adapters_parts_become_content_blocks():
    class Reporter(BaseA2AAdapter):
        async def invoke(self, user_input, context_id=None, **kwargs):
            return [Part(text="Done"), Part(raw=b"a,b", filename="r.csv", media_type="text/csv")]

    _, final = await run(Reporter())
    assert final.content == [
        {"type": "text", "text": "Done"},
        {
            "type": "file",
            "base64": "YSxi",
            "mime_type": "text/csv",
            "extras": {"filename": "r.csv"},
        },
    ]


async def test_an_adapter_hears_of_a_cancel():
    started, canceled = asyncio.Event(), []

    class Slow(BaseA2AAdapter):
        async def invoke(self, user_input, context_id=None, **kwargs):
            started.set()
            await asyncio.Event().wait()

        async def cancel(self, context_id=None, **kwargs):
            canceled.append(context_id)

    task = asyncio.create_task(run(Slow()))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert canceled == [ADAPTER_CONTEXT]


@pytest.mark.parametrize(
    ("said", "parser"),
    [("red, blue", CommaSeparatedListOutputParser()), ('["red", "blue"]', JsonOutputParser())],
)
async def test_a_parsed_list_is_whole(said, parser):
    _, final = await run(FakeListChatModel(responses=[said]) | parser)
    assert json.loads(final.text) == ["red", "blue"]


async def test_a_chain_may_assign_some_of_its_prompts_variables():
    retrieve = RunnablePassthrough.assign(context=lambda given: given["question"].upper())
    prompt = ChatPromptTemplate.from_template("{context}: {question}")
    _, final = await run(retrieve | prompt | (lambda value: value.messages[0].text))
    assert final.text == "HI THERE: hi there"


@pytest.mark.filterwarnings("ignore:.*RunnableWithMessageHistory")
async def test_a_chain_with_a_history_of_its_own_is_refused():
    chain = RunnableWithMessageHistory(FakeListChatModel(responses=["hi"]), lambda session_id: None)
    with pytest.raises(SetupError, match="the chain inside"):
        await build_agent(chain, None, "acme")
