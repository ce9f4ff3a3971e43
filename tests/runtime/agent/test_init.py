"""`init` in a project that exists. tests/release/image builds the Dockerfiles that it writes."""

import json
import subprocess

import pytest
from click.testing import CliRunner

from solace_agent_mesh_langgraph.cli import main
from tests.support.python import run_python

GRAPH = "import re\nWORD = re.compile('a')\ninner = a.compile()\napp = b.compile(name='x')\n"
LOCK = """\
[[package]]
name = "langgraph-sdk"
version = "0.3"
[[package]]
name = "langgraph"
version = "%s"
"""
POETRY = """\
[build-system]
build-backend = "poetry.core.masonry.api"
[tool.poetry]
name = "My-Notes"
%s
[tool.poetry.dependencies]
langgraph = "%s"
"""
PROJECT = '[project]\ndependencies = ["%s"]\n'
CODE = "COPY --chown=10001:10001 . /agent/\n"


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
        "@entrypoint(checkpointer=saver)\nasync def app(text):\n    return text",
        "app = b.compile(saver)\nWORD = regex.compile(TEXT)\nnet = torch.compile(net)",
        "app = b.compile()\nQUERY = jmespath.compile('a.b')",
        "app = b.compile()\ndef other():\n    return b.compile()",
    ],
)
def test_the_graph_of_a_project_with_no_langgraph_json_is_found(init, tmp_path, source):
    others = {
        "helper.py": "def worker(model):\n    return create_agent(model)",
        "agent.py": "a = 1",
        "old.py": "a b",
    }
    _, added = init(dict.fromkeys(["src/notes/graph.py", "tests/a.py", ".v/b.py"], source) | others)
    assert "agent.py" not in added
    graphs = json.loads(added["langgraph.json"])["graphs"]
    assert graphs == {tmp_path.name: "./src/notes/graph.py:app"}


@pytest.mark.parametrize(
    ("files", "keys", "lines"),
    [
        ({"pyproject.toml": "[tool.ruff]"}, {}, "# RUN pip install -r"),
        ({"pyproject.toml": PROJECT % "rich"}, {}, "uv pip install -r ./pyproject.toml"),
        ({"uv.lock": LOCK % "1.0.9", "setup.py": ""}, {}, "uv sync --frozen"),
        ({"uv.lock": LOCK % "0.6.6", "setup.py": ""}, {}, f"1.0.\n{CODE}RUN pip install .\n"),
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


@pytest.mark.parametrize(
    ("files", "early", "late"),
    [
        ({"requirements.txt": "-r more/a.txt", "more/a.txt": "rich"}, "/agent/more/a.txt", ""),
        ({"requirements.txt": "a @ git+https://example.com/a"}, "RUN pip install -r", ""),
        ({"requirements.txt": "-e ."}, "", "RUN pip install -r ./requirements.txt\n"),
        ({"pyproject.toml": PROJECT % "rich" + "[build-system]"}, "uv pip", "RUN pip install .\n"),
        ({"uv.lock": LOCK % "1.0.9"}, "--no-install-local", ""),
        (
            {"uv.lock": LOCK % "1.0.9" + 'source = {editable = "."}'},
            "uv sync",
            "RUN pip install --no-deps --editable .\n",
        ),
        ({"pyproject.toml": POETRY % ("", "^1")}, "poetry-core", ""),
        (
            {"pyproject.toml": POETRY % ("package-mode = false", "^1"), "my_notes/a.py": ""},
            "poetry-core",
            "",
        ),
        (
            {"pyproject.toml": POETRY % ("", "^1"), "my_notes/a.py": "", "poetry.lock": LOCK % 1},
            "/agent/poetry.lock",
            "RUN pip install --no-deps .\n",
        ),
    ],
)
def test_only_what_needs_the_code_is_installed_after_its_copy(init, files, early, late):
    before, after = init(files | {"langgraph.json": listing()})[1]["Dockerfile"].split(CODE)
    assert early in before
    assert after == late


@pytest.mark.parametrize(
    ("name", "text", "is_old"),
    [
        ("requirements.txt", "LangGraph==0.2.60  # pinned", True),
        ("requirements.txt", "langgraph >=0.2, <1.0", True),
        ("requirements.txt", "langchain_core~=0.3.1", True),
        ("requirements.txt", "langgraph>=0.2,<1.5\nlanggraph-sdk==0.1\nlangchain>0.3", False),
        ("pyproject.toml", PROJECT % "langgraph (>=0.6,<0.7)", True),
        ("pyproject.toml", POETRY % ("", "^0.2"), True),
        ("pyproject.toml", POETRY % ("", ">=0.2"), False),
        ("poetry.lock", LOCK % "0.6.6", True),
        ("uv.lock", LOCK % "1.0.0", False),
    ],
)
def test_a_pin_below_what_the_runtime_needs_is_named(init, name, text, is_old):
    output, _ = init({name: text, "langgraph.json": listing()})
    assert (f"pins:\n  {name}: " in output) == is_old


@pytest.mark.parametrize("name", ["team.py", "agent.py", "agent.ipynb"])
def test_a_project_whose_graph_is_not_found_gets_nothing(tmp_path, name):
    (tmp_path / name).write_text("class Team:\n    def build(self):\n        graph = b.compile()")
    result = CliRunner().invoke(main, ["init", str(tmp_path)])
    assert result.exit_code == 1 and "no graph was found" in result.output
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_new_agents_test_passes_and_stays_out_of_the_image(init, tmp_path):
    assert "test_agent.py" in init({})[1][".dockerignore"].splitlines()
    tested = run_python(["-m", "pytest", "-q"], cwd=tmp_path)
    assert tested.returncode == 0, tested.stdout
