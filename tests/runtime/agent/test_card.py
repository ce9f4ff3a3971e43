import copy
import json
import re
from dataclasses import dataclass
from typing import NotRequired, TypedDict

import pytest
from a2a.compat.v0_3.types import AgentCard
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain.agents.middleware import TodoListMiddleware
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.language_models import GenericFakeChatModel
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel

from solace_agent_mesh_langgraph.agent.card import complete_card, read_card
from solace_agent_mesh_langgraph.agent.loading import build_agent
from solace_agent_mesh_langgraph.errors import SetupError

CARD = {"name": "PDFDocFormatter", "description": "Résumé «notes»"}
ECHO = "def graph(text): return text"
MODEL = GenericFakeChatModel(messages=iter([]))


def graph_of(state, node=lambda state: {}, **schemas):
    return StateGraph(state, **schemas).add_node("step", node).add_edge(START, "step")


async def completed(card=CARD, graph=None, **options):
    agent = await build_agent(graph or graph_of(MessagesState), card, "acme/prod//", **options)
    AgentCard.model_validate(agent.card)
    return agent.card


def extensions(card):
    prefix = "https://solace.com/a2a/extensions/"
    listed = card["capabilities"]["extensions"]
    return {item["uri"].removeprefix(prefix): item.get("params") for item in listed}


async def test_a_name_and_a_description_are_enough():
    card = await completed()
    assert card["url"] == "solace:acme/prod/a2a/v1/agent/request/PDFDocFormatter"
    assert card["capabilities"]["streaming"] is True
    assert card["defaultInputModes"] == card["defaultOutputModes"] == ["text", "file"]
    assert extensions(card) == {"display-name": {"display_name": "PDF Doc Formatter"}}


async def test_what_the_user_wrote_is_kept_and_their_dict_untouched():
    shown = {
        "uri": "https://solace.com/a2a/extensions/display-name",
        "params": {"display_name": "X"},
    }
    written = CARD | {
        "url": "https://agents.example/docs",
        "version": "7",
        "default_input_modes": ["text/csv"],
        "iconUrl": None,
        "team_name": "docs",
        "capabilities": {"streaming": False, "extensions": [shown]},
        "skills": [{"name": "Tidy up", "examples": ["x"]}],
    }
    before = copy.deepcopy(written)
    card = await completed(written)
    assert written == before
    assert (card["url"], card["version"], card["team_name"]) == (written["url"], "7", "docs")
    assert card["defaultInputModes"] == ["text/csv"]
    assert card["capabilities"].items() >= written["capabilities"].items()
    assert card["skills"] == [
        {
            "id": "tidy_up",
            "name": "Tidy up",
            "description": "Tidy up",
            "tags": [],
            "examples": ["x"],
        }
    ]


async def test_a_mesh_address_follows_the_namespace():
    card = await completed(CARD | {"url": "solace:old/x", "displayName": "Résumés & more"})
    assert card["url"].startswith("solace:acme/prod/")
    assert extensions(card)["display-name"] == {"display_name": "Résumés & more"}


async def test_a_card_is_made_up_from_the_graph_or_the_folder(load):
    assert (await load({"agent.py": ECHO})).name == "my_helper"
    card = await completed(None, graph_of(MessagesState).compile(name="Café / Bar"))
    assert (card["name"], card["description"]) == ("Cafe_Bar", "The Cafe Bar agent.")
    assert extensions(card)["display-name"] == {"display_name": "Café / Bar"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_card_as_people_save_it(load, encoding):
    text = json.dumps(CARD | {"name": " Notes "}, indent="\t", ensure_ascii=False)
    saved = f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding)
    agent = await load({"agent.py": ECHO, "agent_card.json": saved})
    assert (agent.name, agent.card["description"]) == ("Notes", CARD["description"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"name": "a",\n}', "line [12].*no comma after the last item"),
        (b"", "is not JSON"),
        (b"[]", "one JSON object"),
        ('{"name": "é"}'.encode("cp1252"), "Save it as UTF-8"),
        (b'{"a": NaN}', "JSON cannot carry"),
        (rb'{"a": "\ud800"}', "JSON cannot carry"),
        pytest.param(b" " * 1_000_001, "larger than 1,000,000 bytes", id="large"),
        pytest.param(b'{"a":' * 65 + b"1" + b"}" * 65, "more than 64 levels", id="deep"),
        pytest.param(b"[" * 200_000, "more than 64 levels", id="very deep"),
    ],
)
async def test_a_bad_file_is_named(load, content, message):
    with pytest.raises(SetupError, match=rf"agent_card\.json.*{message}"):
        await load({"agent.py": ECHO, "agent_card.json": content})


@pytest.mark.parametrize(
    ("name", "on_the_mesh"),
    [
        ("Currency Agent", "Currency_Agent"),
        ("Q&A / Café (v1.2)", "Q_A_Cafe_v1_2"),
        ("C++ Tutor", "C_Tutor_f1f8a36d"),
        ("C# Tutor", "C_Tutor_a52da201"),
        ("天气 助手", "agent_eb159e7b"),
    ],
)
async def test_any_name_is_shown_as_written_and_gives_a_lasting_mesh_name(name, on_the_mesh):
    card = await completed(CARD | {"name": name})
    assert card["name"] == on_the_mesh
    assert card["url"].endswith(f"/request/{on_the_mesh}")
    assert extensions(card)["display-name"] == {"display_name": name}


@pytest.mark.parametrize("name", ["a.b-c_d", "Résumé", "天气", "x" * 100])
def test_a_name_that_a_topic_can_hold_is_the_mesh_name(name):
    assert read_card(CARD | {"name": name})["name"] == name


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text(max_size=150).filter(str.strip))
def test_no_name_is_unsafe_in_a_topic(name):
    derived = read_card(CARD | {"name": name})["name"]
    assert re.fullmatch(r"[\w.-]+", derived) and len(derived.encode()) <= 100


async def test_a_card_for_a2a_1_0():
    needs = [{"schemes": {"login": {"list": ["read"]}, "key": {}}}]
    flows = {"clientCredentials": {"tokenUrl": "https://id.example/token", "scopes": {"read": "R"}}}
    written = {
        "supportedInterfaces": [{"url": "https://a.example", "protocolBinding": "GRPC"}],
        "capabilities": {"extended_agent_card": True},
        "securitySchemes": {
            "login": {"oauth2SecurityScheme": {"flows": flows}},
            "key": {"apiKeySecurityScheme": {"location": "header", "name": "X-Key"}},
            "peer": {"mtlsSecurityScheme": {}},
        },
        "securityRequirements": needs,
        "skills": [{"id": "plan", "security_requirements": needs}],
    }
    card = await completed(CARD | written)
    assert card["securitySchemes"] == {
        "login": {"type": "oauth2", "flows": flows},
        "key": {"type": "apiKey", "in": "header", "name": "X-Key"},
        "peer": {"type": "mutualTLS"},
    }
    assert card["security"] == card["skills"][0]["security"] == [{"login": ["read"], "key": []}]
    assert "securityRequirements" not in card
    assert card["supportsAuthenticatedExtendedCard"] is True


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"version": 1.5}, {"version": "1.5"}),
        ({"provider": "Acme"}, {"provider": {"organization": "Acme", "url": ""}}),
        (
            {"provider": {"name": "Acme", "url": "u"}},
            {"provider": {"name": "Acme", "organization": "Acme", "url": "u"}},
        ),
        ({"capabilities": ["grading"]}, {"skills": [{"name": "grading"}]}),
        (
            {"skills": [{"id": "a", "examples": [{"city": "Köln"}]}]},
            {"skills": [{"id": "a", "examples": ['{"city": "Köln"}']}]},
        ),
    ],
)
def test_a_common_shortcut_is_understood(written, meant):
    assert read_card(CARD | written) == CARD | meant


DOCUMENTED = '"""Plans trips\nby rail.\n\nDetails."""\n' + ECHO
PACKAGE = '[project]\ndescription = "Books travel."'
TWO_GRAPHS = json.dumps({"graphs": {"a": "agent.py:graph", "b": "b.py:graph"}})
DESCRIBED = json.dumps({"graphs": {"a": {"path": "agent.py:graph", "description": "Finds."}}})


@pytest.mark.parametrize(
    ("files", "description"),
    [
        ({}, "Plans trips by rail."),
        ({"pyproject.toml": PACKAGE}, "Books travel."),
        ({"pyproject.toml": "\ufeff" + PACKAGE.replace("project", "tool.poetry")}, "Books travel."),
        ({"pyproject.toml": PACKAGE, "langgraph.json": DESCRIBED}, "Finds."),
        ({"pyproject.toml": PACKAGE, "langgraph.json": TWO_GRAPHS}, "Plans trips by rail."),
        (
            {"pyproject.toml": 'project.description = "Add your description here"'},
            "Plans trips by rail.",
        ),
        ({"pyproject.toml": "["}, "Plans trips by rail."),
    ],
)
async def test_with_no_card_the_project_gives_the_description(load, files, description):
    assert (await load({"agent.py": DOCUMENTED, **files})).card["description"] == description


async def test_a_card_with_no_skills_gets_one():
    def forecast(city: str):
        """Tells the weather.

        Args:
            city: Where.
        """

    graph = create_agent(MODEL, [forecast], middleware=[TodoListMiddleware()])
    [made_up] = (await completed(None, graph))["skills"]
    assert made_up["description"].endswith(" agent. Its tools: forecast.")
    assert (await completed(CARD, graph))["skills"] == [
        {"id": "ask", "name": "ask", "description": CARD["description"], "tags": []}
    ]


async def test_a_name_that_some_models_refuse_warns(caplog):
    assert (await completed(CARD | {"name": "Résumé"}))["name"] == "Résumé"
    assert "Resume is safe" in caplog.text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": [1]}, "version must be text"),
        ({"name": " "}, "name is empty"),
        ({"skills": [{"name": "a", "tags": "x"}]}, r"skills\[0\]\.tags must be a list"),
        ({"skills": [{}]}, r"skills\[0\]\.name is missing"),
        ({"capabilities": {"streaming": "yes"}}, r"capabilities\.streaming must be true or false"),
        ({"provider": {"url": "u"}}, r"provider\.organization is missing"),
        ({"securitySchemes": {"key": {"httpAuthSecurityScheme": 1}}}, r"key\.type is missing"),
        ({"securitySchemes": {"key": {"type": "http"}}}, r"key\.scheme is missing"),
        ({"securitySchemes": {"key": {"type": "magic"}}}, "must be one of apiKey"),
    ],
)
async def test_a_card_that_sam_would_drop_names_the_field(fields, message):
    with pytest.raises(SetupError, match=message):
        await completed(CARD | fields)


fields = st.sampled_from(
    [
        *(field.alias for field in AgentCard.model_fields.values()),
        *("id", "tags", "uri", "extensions", "params", "type", "organization", "streaming"),
        *("securityRequirements", "schemes", "list", "httpAuthSecurityScheme", "examples"),
    ]
)
values = st.recursive(
    st.sampled_from([None, True, 1, "", "a", "http"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(fields, inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.dictionaries(fields, values, max_size=2))
def test_any_card_is_refused_or_valid_a2a(written):
    try:
        card = complete_card(read_card(CARD | written), "acme", {}, {})
    except SetupError as error:
        assert error.problems
    else:
        AgentCard.model_validate(card)


async def test_tools_are_read_from_the_graph_and_its_subgraphs():
    def forecast(city: str):
        """Tells the weather."""

    graph = graph_of(MessagesState, create_agent(MODEL, [forecast]))
    (tool,) = extensions(await completed(graph=graph))["sam/tools"]["tools"]
    assert (tool["name"], tool["description"]) == ("forecast", "Tells the weather.")


class Line(BaseModel):
    sku: str


class Order(TypedDict):
    lines: list[Line]
    note: NotRequired[str]


@dataclass
class Quote:
    total: float


class Pricing(Order):
    total: float
    client: json.JSONDecoder


async def test_a_graph_without_messages_shows_its_schemas():
    agent = await build_agent(graph_of(Pricing, input_schema=Order, output_schema=Quote), CARD, "a")
    schemas = extensions(agent.card)["sam/schemas"]
    assert not agent.takes_messages
    assert schemas["input_schema"]["required"] == ["lines"]
    assert schemas["input_schema"]["properties"]["lines"]["items"] == {"$ref": "#/$defs/Line"}
    assert schemas["input_schema"]["$defs"]["Line"]["required"] == ["sku"]
    assert schemas["output_schema"]["properties"]["total"]["type"] == "number"


async def test_a_state_that_is_also_the_input_requires_nothing():
    schema = extensions(await completed(graph=graph_of(Pricing)))["sam/schemas"]["input_schema"]
    assert list(schema["properties"]) == ["lines", "note", "total", "client"]
    assert "required" not in schema


async def test_types_that_cannot_be_described_are_left_open():
    class Tree(TypedDict):
        parent: "Unimported"  # noqa: F821

    class Search(TypedDict):
        tree: Tree

    schema = extensions(await completed(graph=graph_of(Search)))["sam/schemas"]["input_schema"]
    assert schema["properties"]["tree"]["properties"] == {"parent": {}}


async def test_a_mapper_hides_the_schema_behind_it():
    card = await completed(graph=graph_of(Line), input_mapper=dict)
    assert list(extensions(card)["sam/schemas"]) == ["output_schema"]


async def test_the_functional_api():
    @entrypoint()
    def price(order: Order) -> Quote: ...

    @entrypoint()
    def chat(state: MessagesState): ...

    schemas = extensions(await completed(graph=price))["sam/schemas"]
    assert schemas["input_schema"]["required"] == ["lines"]
    assert schemas["output_schema"]["required"] == ["total"]
    assert (await build_agent(chat, None, "acme")).takes_messages


class Answered(MessagesState):
    structured_response: Line


@pytest.mark.parametrize(
    "chosen", [Line, ToolStrategy(Line), ProviderStrategy(Line), Line.model_json_schema()]
)
async def test_a_structured_response_gives_the_output_schema(chosen):
    card = await completed(graph=create_agent(MODEL, response_format=chosen))
    assert extensions(card)["sam/schemas"] == {"output_schema": Line.model_json_schema()}


async def test_a_typed_state_key_gives_it_too_and_a_plain_agent_has_none():
    card = await completed(graph=graph_of(Answered))
    assert extensions(card)["sam/schemas"] == {"output_schema": Line.model_json_schema()}
    assert "sam/schemas" not in extensions(await completed(graph=create_agent(MODEL)))
