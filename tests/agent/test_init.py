"""`init` in a project that exists. tests/image builds the Dockerfiles that it writes."""

import json
import subprocess

import pytest
from click.testing import CliRunner

from solace_agent_mesh_langgraph.cli import main

GRAPH = "import re\nWORD = re.compile('a')\ninner = a.compile()\napp = b.compile(name='x')\n"
LOCK = 'name = "langgraph"\nversion = "%s"\n\nname = "langgraph-sdk"\nversion = "0.3"\n'


def listing(**keys):
    return json.dumps({"graphs": {"notes": "./src/notes/graph.py:app"}, **keys})


@pytest.fixture
def init(tmp_path):
    """Gives the output, and the files that were added."""

    def init(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        result = CliRunner().invoke(main, ["init", str(tmp_path)])
        assert result.exit_code == 0, result.output
        for name, text in files.items():
            now = (tmp_path / name).read_text()
            assert now.startswith(text) if name.endswith("ignore") else now == text
        added = [path for path in tmp_path.iterdir() if path.is_file() and path.name not in files]
        return result.output, {path.name: path.read_text() for path in added}

    return init


def test_a_project_gets_no_second_agent_and_its_secrets_stay_out(init):
    output, added = init({"langgraph.json": listing(env="./config/secrets")})
    assert set(added) == {"Dockerfile", ".dockerignore", ".gitignore", ".env.example"}
    assert {"**/.env", "config/secrets", ".venv"} <= set(added[".dockerignore"].splitlines())
    assert "Add the line" not in output


@pytest.mark.parametrize("text", [None, "", "build", "build\n", "# **/.sam-langgraph\n"])
def test_conversations_stay_out_of_git_and_of_images(init, tmp_path, text):
    names = [".gitignore", ".dockerignore"]
    if text is not None:
        names += [".containerignore", "Dockerfile.dockerignore"]
        init(dict.fromkeys(names, text))
    for _ in range(2):
        init({})
        for name in names:
            assert (tmp_path / name).read_text().splitlines().count("**/.sam-langgraph") == 1
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    subprocess.run(["git", "check-ignore", ".sam-langgraph/agent.db"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "source",
    [
        GRAPH,
        "app: Graph = (\n    StateGraph(State)\n    .compile()\n)\nWORD = re.compile('a')",
        "async def app(config):\n    made = b.compile()\n    return made",
        "def app(size=1):\n    return create_agent(m)\ndef main():\n    print(b.compile())",
        "app = b.compile()\ndef other():\n    return b.compile()",
    ],
)
def test_the_graph_of_a_project_with_no_langgraph_json_is_found(init, tmp_path, source):
    others = {"helper.py": "def worker(model):\n    return create_agent(model)", "old.py": "a b"}
    _, added = init(dict.fromkeys(["src/notes/graph.py", "tests/a.py", ".v/b.py"], source) | others)
    assert "agent.py" not in added
    graphs = json.loads(added["langgraph.json"])["graphs"]
    assert graphs == {tmp_path.name: "./src/notes/graph.py:app"}


@pytest.mark.parametrize(
    ("files", "keys", "lines"),
    [
        ({"pyproject.toml": "[tool.ruff]"}, {}, "# RUN pip install -r"),
        ({"pyproject.toml": "[project]"}, {}, "uv pip install -r ./pyproject.toml"),
        ({"uv.lock": LOCK % "1.0.9", "setup.py": ""}, {}, "uv sync --frozen"),
        ({"uv.lock": LOCK % "0.6.6", "setup.py": ""}, {}, "than 1.0.\nRUN pip install .\n"),
        ({"a b/setup.py": ""}, {"dependencies": ["./a b/"]}, "\nRUN pip install './a b'\n"),
        ({}, {"dependencies": ["rich>=13", "httpx"]}, "\nRUN pip install 'rich>=13' httpx\n"),
        ({}, {"dependencies": ["../shared"]}, "# ../shared is outside"),
        ({}, {"dockerfile_lines": ["RUN true"]}, "\nUSER root\nRUN true\nUSER 10001:10001\n"),
    ],
)
def test_the_dockerfile_fits_the_project(init, files, keys, lines):
    assert lines in init(files | {"langgraph.json": listing(**keys)})[1]["Dockerfile"]


def test_docker_files_made_for_something_else_are_kept_and_the_risk_is_named(init):
    files = {"langgraph.json": listing(), "Dockerfile": "FROM python", ".dockerignore": ".venv\n"}
    output, added = init(files)
    assert set(added) == {"Dockerfile.sam", ".gitignore", ".env.example"}
    assert "Add the line .env to .dockerignore" in output
