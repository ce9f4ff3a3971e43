import asyncio
import json
import sys

import pytest

from solace_agent_mesh_langgraph.agent.loading import load_agent
from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.settings.agent import AgentSettings

BUILDER = """
import asyncio, contextlib
from langgraph.graph import START, MessagesState, StateGraph
WORD = globals().get("WORD", "hello")
builder = StateGraph(MessagesState)
builder.add_node("say", lambda state: {"messages": [("ai", WORD)]}).add_edge(START, "say")
"""
GRAPH = BUILDER + "graph = builder.compile()\n"


async def says(agent):
    return (await agent.graph.ainvoke({"messages": ["hi"]}))["messages"][-1].content


def project(**graphs):
    return json.dumps({"dependencies": ["."], "graphs": graphs})


@pytest.mark.parametrize(
    "export",
    [
        "graph = builder.compile()",
        "graph = builder.compile().with_config(recursion_limit=9)",
        "graph = builder",
        "def graph(): return builder",
        "def graph(model='small'): return builder.compile()",
        "def graph(config): return builder.compile(config['configurable'].get('saver'))",
        "async def graph(options: 'RunnableConfig'): return builder.compile()",
        "def graph(_config): return builder.compile(name=_config['metadata']['assistant_id'])",
        "def graph(cfg: dict): return builder",
        "def graph(_) -> StateGraph: return builder",
        "def graph(server: 'ServerRuntime', settings): return settings['configurable'] and builder",
        "async def make(): return builder.compile()\ngraph = asyncio.run(make())",
        "graph = asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, builder))",
        "def graph(): return asyncio.run(asyncio.sleep(0, builder))",
        "@contextlib.contextmanager\ndef graph(): yield builder",
    ],
)
async def test_every_form_of_graph_loads(load, export):
    agent = await load({"agent.py": BUILDER + export})
    assert agent.takes_messages
    assert await says(agent) == "hello"


async def test_a_factory_that_looks_like_an_agent_function_is_told_so(load):
    with pytest.raises(TypeError, match="Name a factory's parameter config"):
        await says(await load({"agent.py": BUILDER + "def graph(settings): return builder"}))


async def test_an_async_factory_runs_on_the_serving_loop_and_stays_open(load):
    export = """
seen = []
@contextlib.asynccontextmanager
async def graph(config):
    seen.append(asyncio.get_running_loop())
    yield builder
    seen.append("closed")
"""
    agent = await load({"agent.py": BUILDER + export})
    assert sys.modules["agent"].seen == [asyncio.get_running_loop()]
    await agent.resources.aclose()
    assert sys.modules["agent"].seen[-1] == "closed"


@pytest.mark.parametrize(
    ("path", "statement", "packages"),
    [
        ("agent.py", "from words import WORD", []),
        ("agent.py", "from .words import WORD", []),
        ("agent.py", "from .words import WORD", ["__init__.py"]),
        ("my-agent.py", "from words import WORD", []),
        ("1.2_agent.py", "from words import WORD", []),
        ("app/graph.v2.py", "from .words import WORD", ["app/__init__.py"]),
        ("v1.2/graph.py", "from .words import WORD", ["v1.2/__init__.py"]),
        ("json.py", "from words import WORD", []),
        ("app/graph.py", "from words import WORD", []),
        ("app/graph.py", "from app.words import WORD", []),
        ("app/graph.py", "from .words import WORD", []),
        ("src/app/graph.py", "from app.words import WORD", ["src/app/__init__.py"]),
        ("src/app/graph.py", "from .words import WORD", ["src/app/__init__.py"]),
        ("app/__init__.py", "from .words import WORD", []),
    ],
)
async def test_siblings_import(load, path, statement, packages):
    sibling = "/".join([*path.split("/")[:-1], "words.py"])
    files = {path: statement + GRAPH, sibling: "WORD = 'sibling'", **dict.fromkeys(packages, "")}
    assert await says(await load(files, graph=path)) == "sibling"


@pytest.mark.parametrize("statement", ["", "from . import words"])
async def test_the_agent_is_imported_once_however_it_is_reached(load, statement):
    files = {
        "agent.py": statement + GRAPH,
        "words.py": "",
        "mappers.py": "import agent\ndef read(task): return agent.graph",
    }
    agent = await load(files, input_mapper="mappers.py:read")
    assert agent.input_mapper(None) is agent.graph


async def test_a_module_can_be_named(load):
    assert await says(await load({"app/main.py": GRAPH}, graph="app.main:builder")) == "hello"


async def test_langgraph_json_names_the_graph(load):
    listing = project(notes={"path": "./app/main.py:builder", "description": "Takes notes."})
    agent = await load({"app/main.py": BUILDER, "langgraph.json": listing})
    assert (agent.name, agent.card["description"]) == ("notes", "Takes notes.")


async def test_one_of_several_graphs_has_to_be_chosen(load):
    files = {
        "a.py": "WORD = 'a'" + GRAPH,
        "b.py": "WORD = 'b'" + GRAPH,
        "langgraph.json": project(first="./a.py:graph", second="./b.py:graph"),
    }
    with pytest.raises(SetupError, match=r"first, second\. Set AGENT_GRAPH"):
        await load(files)
    assert await says(await load(files, graph="second")) == "b"
    assert await says(await load(files, graph="a.py:graph")) == "a"


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({"main.py": ""}, {}, r"no agent\.py in .*there: main\.py.*AGENT_GRAPH"),
        ({"agent.py": BUILDER}, {}, r"no 'graph' \(found: builder\).*AGENT_GRAPH=agent\.py:NAME"),
        ({"agent.py": GRAPH}, {"graph": "graph"}, "give a file and a name"),
        ({"agent.py": "graph = None"}, {}, "of type NoneType. Export a compiled graph"),
        ({"agent.py": "def graph(): pass"}, {}, "factory returned NoneType"),
        ({"agent.py": "def graph(state): pass"}, {}, "A node belongs in a StateGraph"),
        ({"agent.py": "def graph(a, b): pass"}, {}, r"function of \(a, b\)"),
        ({"agent.py": "graph = ("}, {}, r'(?s)agent\.py", line 1.*SyntaxError'),
        ({"agent.py": "import absent"}, {}, r"(?s)named 'absent'.*requirements\.txt"),
        ({"agent.py": "raise SystemExit('no key')"}, {}, "SystemExit: no key"),
        ({"agent.py": "def graph(): exit('no key')"}, {}, "SystemExit: no key"),
        ({"agent.py": "async def graph(): 1 / 0"}, {}, "(?s)in graph.*ZeroDivisionError"),
        ({"agent.py": BUILDER + "graph = StateGraph(dict)"}, {}, "must have an entrypoint"),
        ({"agent.py": GRAPH.replace("(MessagesState)", "(dict)")}, {}, "no `messages` key"),
        ({"agent.py": GRAPH}, {"input_key": "query"}, "has these keys: messages"),
        ({"agent.py": GRAPH}, {"output_key": "reply"}, "output has these keys: messages"),
        ({"agent.py": GRAPH}, {"output_mapper": "agent.py:WORD"}, "output mapper is of type str"),
        ({"agent.py": GRAPH}, {"input_mapper": "agent.py:read"}, "set AGENT_INPUT_MAPPER"),
        ({"agent.py": GRAPH}, {"card": "card.json"}, r"Cannot read .*card\.json"),
        ({"langgraph.json": project(one=7)}, {}, r"give graphs\.one a path"),
    ],
)
async def test_a_mistake_says_what_was_found_and_what_to_do(load, files, settings, message):
    with pytest.raises(SetupError, match=message):
        await load(files, **settings)


async def test_a_missing_folder(tmp_path):
    with pytest.raises(SetupError, match="not a folder"):
        await load_agent(AgentSettings(directory=tmp_path / "absent"), "acme")


async def test_all_problems_come_together_with_only_the_users_frames(load):
    files = {
        "agent.py": "import words",
        "words.py": "import json\njson.loads('{')",
        "agent_card.json": '{"name": ""}',
    }
    with pytest.raises(SetupError) as caught:
        await load(files)
    trace, description, name = caught.value.problems
    frames = [line.rpartition("/")[2] for line in trace.splitlines() if 'File "' in line]
    assert frames == ['agent.py", line 1, in <module>', 'words.py", line 2, in <module>']
    assert "JSONDecodeError" in trace
    assert "description is missing" in description
    assert "name is empty" in name
