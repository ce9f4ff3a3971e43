"""An MCP server's requests for input, in the form in which LangChain's MCP client asks them."""

import json

import pytest
from langgraph.types import interrupt

from tests.support.deployment import Deployment, chain, say

DECLINE = {"action": "decline"}
LINK = {"key": "k", "message": "Sign in.", "mode": "url", "url": "https://example.org/login"}


def form(key="k", **fields):
    schema = {"type": "object", "properties": fields, "required": list(fields)[:1]}
    return {"key": key, "message": "Tell me.", "mode": "form", "requested_schema": schema}


def accept(**content):
    return {"action": "accept", "content": content}


GUESTS = form(guests={"type": "integer", "description": "How many"}, name={"type": "string"})


async def converse(requests, answer):
    def call(state):
        value = {"type": "mcp_elicitation", "tool_name": "book", "requests": requests}
        return say(json.dumps(interrupt(value)["responses"]))

    deployment = await Deployment.of(chain(call))
    asked, reply = [await deployment.ask(each) for each in ("go", answer)]
    return asked.content.text, None if reply.questions else json.loads(reply.content.text)


@pytest.mark.parametrize(
    ("request_", "answer", "response"),
    [
        (form(), "yes", accept()),
        (form(), "maybe", None),
        (form(), "no, thanks", DECLINE),
        (form(sure={"type": "boolean"}), "yes", accept(sure=True)),
        (form(sure={"type": "boolean"}), "no", accept(sure=False)),
        (form(size={"type": "string", "enum": ["S", "L"]}), "l", accept(size="L")),
        (form(size={"type": "string", "enum": ["S", "L"]}), "M", None),
        (form(size={"type": "string", "enum": ["S", "L"]}), "no", DECLINE),
        (form(wish={"type": "string"}), "no onions", accept(wish="no onions")),
        (form(wish={"type": "string"}), "no", DECLINE),
        (form(wish={"type": "string"}), "cancel", {"action": "cancel"}),
        (form(count={"type": "integer"}), "4", accept(count=4)),
        (form(count={"type": "integer"}), "four", None),
        (GUESTS, '{"guests": 4}', accept(guests=4)),
        (GUESTS, {"responses": {"k": accept(guests=4)}}, accept(guests=4)),
        (GUESTS, '{"name": "Ada"}', None),
        (GUESTS, '{"guests": true}', None),
        (GUESTS, "yes", None),
        (LINK, "yes", {"action": "accept"}),
        (LINK, "no", DECLINE),
    ],
)
async def test_an_answer_becomes_the_response_that_mcp_expects(request_, answer, response):
    _, responses = await converse([request_], answer)
    assert responses == (response and {"k": response})


async def test_several_requests_are_asked_in_words_and_answered_by_number():
    asked, responses = await converse([LINK, GUESTS | {"key": "g"}], '1: yes\n2: {"guests": 2}')
    assert "`book` asks: Sign in.\n\nhttps://example.org/login" in asked
    assert "- `guests`: How many (integer)" in asked and "mcp_elicitation" not in asked
    assert responses == {"k": {"action": "accept"}, "g": accept(guests=2)}
