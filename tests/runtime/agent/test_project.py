import json
import logging

import pytest

from solace_agent_mesh_langgraph.errors import SetupError
from tests.runtime.cli.commands import command

ECHO = "def graph(text): return text"
AUTH = {"path": "./auth.py:auth"}


def project(**keys):
    return {
        "agent.py": ECHO,
        "langgraph.json": json.dumps({"graphs": {"echo": "./agent.py:graph"}, **keys}),
    }


@pytest.mark.parametrize("graph", [None, "agent.py:graph"])
async def test_the_agent_carries_its_project_however_the_graph_is_chosen(load, graph):
    store = {
        "index": {"dims": 3, "embed": "openai:text-embedding-3-small"},
        "ttl": {"default_ttl": 5},
    }
    found = (await load(project(store=store, auth=AUTH), graph=graph)).project
    assert (found.store, found.auth) == (store, AUTH)
    assert [(entry.name, entry.reference) for entry in found.graphs] == [
        ("echo", "./agent.py:graph")
    ]


async def test_a_project_that_is_honoured_in_full_logs_nothing(load, caplog):
    caplog.set_level(logging.INFO)
    keys = {"$schema": "x", "dockerfile_lines": [], "http": None, "store": {"ttl": {}}}
    await load(project(dependencies=[".", "langchain_openai>=0.1", "git+https://x/y"], **keys))
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("keys", "level", "says"),
    [
        *(
            ({key: {"path": "x"}}, "WARNING", f'"{key}" is not used')
            for key in "auth checkpointer encryption http priority ui ui_config webhooks".split()
        ),
        ({"stores": {"ttl": {}}}, "WARNING", 'not a known key. Is it "store"?'),
        ({"store": {"indx": {}}}, "WARNING", '"store.indx" is not used'),
        ({"auth": {"cache": {"ttl_seconds": 9}}}, "WARNING", '"auth.cache" is not used'),
        ({"graphs": {"a": {"path": "agent.py:graph", "tags": 1}}}, "WARNING", '"graphs.a.tags" is'),
        ({"dependencies": ["./gone", "absent[x]>1"]}, "WARNING", "./gone, absent[x]>1."),
        ({"image_distro": "wolfi", "source": {"kind": "uv"}}, "INFO", '"image_distro", "source"'),
        ({"python_version": "3.9"}, "INFO", "is 3.9, and this is Python 3.1"),
        ({"env": "prod.env"}, "INFO", "prod.env, which is absent"),
    ],
)
async def test_a_key_without_effect_is_reported_at_start(load, caplog, keys, level, says):
    caplog.set_level(logging.INFO)
    await load(project(**keys))
    assert [record.levelname for record in caplog.records if says in record.message] == [level]


TWO = {"one": "./agent.py:graph", "two": "./agent.py:graph"}


async def test_it_is_reported_once_for_several_graphs(load, caplog):
    await load(project(graphs=TWO, auth=AUTH, ui={"a": "b"}), graph="*")
    assert [caplog.text.count(f'"{key}" is not used') for key in ("auth", "ui")] == [1, 1]


async def test_the_card_of_a_lone_graph_is_not_dropped_in_silence(load, caplog):
    card = {"name": "Billing", "description": "Bills."}
    files = project(graphs=TWO) | {"agent_card.json": json.dumps(card)}
    assert (await load(files, graph="*")).name == "one"
    assert "Write agent_card.two.json" in caplog.text

    uri = "https://solace.com/a2a/extensions/sam/required-scopes"
    card["capabilities"] = {"extensions": [{"uri": uri, "params": {"scopes": ["billing:read"]}}]}
    files = dict.fromkeys(["agent_card.json", "agent_card.one.json"], json.dumps(card))
    with pytest.raises(SetupError, match=r"^two: .*required scopes"):
        await load(files, graph="*")


def test_check_reports_it_too(tmp_path):
    keys = {"http": {"app": "./app.py:app"}, "auth": AUTH, "image_distro": "wolfi"}
    for name, text in project(**keys).items():
        (tmp_path / name).write_text(text)
    checked = command("check", tmp_path)
    assert (checked.returncode, checked.stderr) == (0, "")
    assert '"http" is not used' in checked.stdout and '"auth" is not used' in checked.stdout
    assert '"image_distro"' in checked.stdout


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"graphs": ["a"]}, '"graphs" must be an object'),
        ({"dependencies": "."}, '"dependencies" must be a list'),
        ({"env": 7}, '"env" must be a path'),
        ({"env": {"A=B": "c"}}, "env.A=B is no variable"),
        ({"env": {"A": ["b"]}}, "env.A is no variable"),
        ({"auth": "./auth.py:auth"}, '"auth" must be an object'),
    ],
)
async def test_a_key_of_the_wrong_shape_is_named(load, keys, message):
    with pytest.raises(SetupError, match=message):
        await load(project(**keys))


@pytest.mark.parametrize(
    "env", ["./settings/dev.env", {"A": "named", "B": "named", "SAM_NAMESPACE": 7}]
)
def test_env_reaches_the_graph_and_the_settings_between_real_variables_and_dotenv(tmp_path, env):
    files = project(env=env) | {
        "agent.py": "import os\nprint(*map(os.getenv, 'ABC'))\n" + ECHO,
        "settings/dev.env": '\ufeffA=named\r\n\r\nexport B="named"\r\nSAM_NAMESPACE=7\r\n',
        ".env": "A=dotenv\nB=dotenv\nC=dotenv",
    }
    (tmp_path / "settings").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text, "utf-8")
    checked = command("check", tmp_path, A="real")
    assert checked.stderr == "real named dotenv\n"
    assert "namespace   7\n" in checked.stdout
