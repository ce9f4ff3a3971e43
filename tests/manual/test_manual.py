"""The manual agrees with the code, its links lead somewhere, and its examples run."""

import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from pydantic import SecretStr

from solace_agent_mesh_langgraph import settings
from solace_agent_mesh_langgraph.settings.group import Group, is_secret, variables
from tests.support import ROOT
from tests.support.openai_server import OpenAIServer

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]


def fields():
    for module in pkgutil.iter_modules(settings.__path__):
        import_module(f"{settings.__name__}.{module.name}")
    ours = (g for g in Group.__subclasses__() if g.__module__.startswith(settings.__name__))
    return [field for group in ours for field in group.model_fields.values()]


def as_written(default):
    if isinstance(default, SecretStr):
        return default.get_secret_value()
    if isinstance(default, tuple | frozenset):
        return ",".join(default)
    return (
        str(default).lower()
        if isinstance(default, bool)
        else ""
        if default is None
        else str(default)
    )


def test_the_settings_page_lists_every_variable_with_its_default():
    rows = re.findall(r"^\| (`.*?`)( †)? \|(.*?)\|", (ROOT / "docs/settings.md").read_text(), re.M)
    listed = {
        tuple(re.findall(r"\w+", names)): (bool(secret), default.strip(" `"))
        for names, secret, default in rows
    }
    assert listed == {tuple(variables(f)): (is_secret(f), as_written(f.default)) for f in fields()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_variables_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    if page.name == "CHANGELOG.md":  # it also names the variables that are gone
        return
    known = {name for field in fields() for name in variables(field)} | {"SAM_NORMALIZE_ENV"}
    for name in set(re.findall(r"\b(?:SAM|AGENT|SOLACE)_[A-Z_]*[A-Z]\b", text)):
        is_known = re.sub("_(FILE|VAR)$", "", name) in known  # `sam eval` adds _VAR
        assert is_known or name in known | {"SAM_VENV", "SAM_DATA_DIR"}


def blocks(page, language):
    return re.findall(rf"<!-- tested -->\n```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def shell(script, folder, **env):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["sh", "-ec", script],
        cwd=folder,
        env=os.environ | env | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readmes_examples(tmp_path):
    [commands], [agent] = blocks("README.md", "sh"), blocks("README.md", "python")
    assert "You said: Hello" in shell(commands, tmp_path)
    (tmp_path / "my-agent/agent.py").write_text(agent)
    chat = shell(r"printf 'order 7\nyes\n' | sam-langgraph dev my-agent", tmp_path)
    assert "Refund order 7?" in chat and "Refunded." in chat


def test_the_walkthroughs_examples(tmp_path):
    first, second = blocks("docs/walkthrough.md", "sh")
    assert "You said: Good morning (message 1)" in shell(first + second, tmp_path)
    (tmp_path / "greeter/agent.py").write_text(*blocks("docs/walkthrough.md", "python"))
    with OpenAIServer() as model:
        env = {"OPENAI_BASE_URL": model.base_url, "OPENAI_API_KEY": "key", "LLM_MODEL_NAME": "m"}
        assert shell("echo Bonjour | sam-langgraph dev greeter", tmp_path, **env).strip()
    assert model.requests[0]["messages"][-1]["content"] == "Bonjour"


def test_the_first_example_of_what_a_graph_can_do(tmp_path):
    (tmp_path / "agent.py").write_text(*blocks("docs/graphs.md", "python"))
    chat = shell(r"printf 'A room\nLyon\n' | sam-langgraph dev", tmp_path)
    assert "Which city?" in chat and "Booked a room in Lyon." in chat


def test_the_example_of_a_test(tmp_path):
    (tmp_path / "test_agent.py").write_text(*blocks("docs/testing.md", "python"))
    assert "1 passed" in shell("PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest", tmp_path)


def test_the_first_example_of_calling_a_peer(tmp_path):
    (tmp_path / "front.py").write_text(*blocks("docs/calling-agents.md", "python"))
    shutil.copy(ROOT / "examples/calculator/agent.py", tmp_path / "calculator.py")
    graphs = {"Front": "./front.py:graph", "Calculator": "./calculator.py:graph"}
    (tmp_path / "langgraph.json").write_text(json.dumps({"graphs": graphs}))
    assert shell("echo '6 * 7' | sam-langgraph dev", tmp_path, AGENT_GRAPH="*").strip() == "42"


def test_the_way_in_for_an_existing_project(tmp_path):
    (tmp_path / "src/notes").mkdir(parents=True)
    (tmp_path / "src/notes/graph.py").write_text(*blocks("README.md", "python"))
    (tmp_path / "langgraph.json").write_text('{"graphs": {"notes": "./src/notes/graph.py:graph"}}')
    [commands] = blocks("docs/existing-project.md", "sh")

    # The graph asks a question, for which `dev` exits with 3.
    said = shell(commands.rstrip() + " || test $? = 3", tmp_path)

    assert "notes has no problems" in said and "Refund Hello?" in said
    assert (tmp_path / "Dockerfile").exists() and not (tmp_path / "agent.py").exists()
