"""The `init` command, which finds a folder's graphs and writes the files that it lacks."""

import ast
import json
import re
import shlex
from pathlib import Path

import click

from ..agent.project import DEFAULT_GRAPH, FILE_NAME, Project, read_project
from ..errors import SetupError
from . import options
from .dockerfile import IMAGE, STATE_PATTERN, dockerfile, dockerignore, old_pins
from .workspace import own_files

AGENT = '''\
"""A plain LangGraph graph. The runtime serves `graph`, and remembers each conversation."""

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph


def respond(state: MessagesState):
    # Call a model here: return {"messages": [model.invoke(state["messages"])]}
    said = [message.text for message in state["messages"] if message.type == "human"]
    return {"messages": [AIMessage(f"You said: {said[-1]} (message {len(said)})")]}


graph = StateGraph(MessagesState).add_node(respond).add_edge(START, "respond").compile()
'''

TEST_FILE = "test_agent.py"
TEST = '''\
"""Run it with `pytest`. The agent runs in the test's process, and needs no broker."""

from pathlib import Path

from solace_agent_mesh_langgraph.testing import AgentClient


def test_it_answers_and_remembers_the_chat():
    with AgentClient(Path(__file__).parent) as agent:
        chat = agent.chat(user="ada")
        assert chat.send("Hello").text == "You said: Hello (message 1)"
        assert chat.send("Bye").text == "You said: Bye (message 2)"
'''

ENV = """\
# Copy to .env. In a container, localhost is the container: give the broker's own host name.
SOLACE_BROKER_URL=tcp://localhost:55555
SOLACE_BROKER_VPN=default
SOLACE_BROKER_USERNAME=default
SOLACE_BROKER_PASSWORD=default
# The same as NAMESPACE in SAM's .env.
SAM_NAMESPACE=sam-demo
"""

_BUILDS_GRAPH = re.compile(
    r"(?<!\bre)(?<!\bregex)(?<!\btorch)\.compile\((?![bf]?['\"])"  # not a pattern or a model
    r"|\bcreate_\w*agent\(|@(\w+\.)*entrypoint\b"
)
_NOT_THE_AGENT = {"build", "node_modules", "site-packages", "test", "tests"}
# Podman prefers .containerignore to .dockerignore, and both engines prefer NAME.dockerignore.
_IMAGE_IGNORE_FILES = ("*.dockerignore", "*.containerignore")


@click.command()
@click.argument("directory", metavar="DIR", type=options.FOLDER)
def init(directory: Path) -> None:
    """Add what DIR lacks to be an agent with an image of its own.

    A LangGraph project gets a Dockerfile that installs its packages. A folder with no Python code
    also gets a working agent that needs no key, and a test. A file that is already there is left as
    it is, except that ignore files get a line for the folder that holds the conversations.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        files = {} if read_project(directory).graphs else _agent_files(directory)
        _write(directory, files)
        project = read_project(directory)
        _write(directory, _image_files(project))
        _ignore(directory, STATE_PATTERN, ".gitignore", *_IMAGE_IGNORE_FILES)
        if TEST_FILE in files:
            _ignore(directory, TEST_FILE, *_IMAGE_IGNORE_FILES)
        ignored = (directory / ".dockerignore").read_text("utf-8-sig", "replace")
    except OSError as error:
        raise SetupError(f"Cannot write in {directory}: {error.strerror}.") from None
    if not re.search(r"(?m)^(\*|(\*\*/|/|\*)*\.env\*?)\s*$", ignored):
        click.echo("\nAdd the line .env to .dockerignore, or its secrets will be in the image.")
    if pins := list(old_pins(project)):
        click.echo(
            "\nThe runtime needs LangGraph and LangChain 1.0 or later, but the project pins:"
        )
        click.echo("".join(f"  {pin}\n" for pin in pins), nl=False)
        click.echo("Raise these and test your graph first. Installing the runtime upgrades them.")
    click.echo(f"\nTalk to it: sam-langgraph dev {shlex.quote(str(directory))}")


def _agent_files(directory: Path) -> dict[str, str]:
    files = {}
    name = directory.resolve().name  # an agent with no card has this name already
    code = _code_files(directory)
    found = _find_graphs(directory, code)
    if code and not found:
        example = json.dumps({"graphs": {"agent": "./file.py:graph"}})
        raise SetupError(
            f"{directory} has code, such as {code[0].as_posix()}, but no graph was found in it. "
            "Give the graph a name at the top level of a .py file, as in `graph = Team().graph`, "
            f"and write {example} in {FILE_NAME}. For a new agent, name an empty folder."
        )
    if not found:
        words = re.findall(r"[A-Za-z0-9]+", name)
        name = "".join(word[0].upper() + word[1:] for word in words)[:59] or "MyAgent"
        card = {"name": name, "description": "Repeats what you say, and counts your messages."}
        files = {"agent.py": AGENT, "agent_card.json": json.dumps(card, indent=2) + "\n"}
        files[TEST_FILE], found = TEST, [DEFAULT_GRAPH]
    graphs = {
        name if len(found) == 1 else re.sub(r"\.py:|/", "_", reference): f"./{reference}"
        for reference in found
    }
    project = {"dependencies": ["."], "graphs": graphs, "env": ".env"}
    return files | {FILE_NAME: json.dumps(project, indent=2) + "\n"}


def _code_files(directory: Path) -> list[Path]:
    paths = (path.relative_to(directory) for path in own_files(directory))
    return [
        path
        for path in paths
        if path.suffix in (".py", ".ipynb")
        and not any(part[0] == "." or part in _NOT_THE_AGENT for part in path.parts)
    ]


def _find_graphs(directory: Path, code: list[Path]) -> list[str]:
    """Reads the code without running it, since its packages may not be installed."""
    modules = {path.as_posix(): _parsed(directory / path) for path in code if path.suffix == ".py"}
    if any(map(_defines_graph, modules.get("agent.py", ()))):
        return [DEFAULT_GRAPH]
    names = {file: _graph_in(statements) for file, statements in modules.items()}
    return [f"{file}:{name}" for file, name in names.items() if name]


def _parsed(path: Path) -> list[ast.stmt]:
    try:
        return ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []


def _defines_graph(node: ast.AST) -> bool:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name == "graph"
        case ast.Name("graph", ast.Store()) | ast.alias("graph", None) | ast.alias(_, "graph"):
            return True
    return any(map(_defines_graph, ast.iter_child_nodes(node)))


def _graph_in(statements: list[ast.stmt]) -> str | None:
    """The name of a file's last graph, which is built from those before it, or else a factory."""
    variable = factory = None
    for statement in (each for each in statements if _BUILDS_GRAPH.search(ast.unparse(each))):
        match statement:
            case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
                variable = name
            case ast.FunctionDef() | ast.AsyncFunctionDef() if _is_entrypoint(statement):
                variable = statement.name
            case ast.FunctionDef() | ast.AsyncFunctionDef() if _is_factory(statement):
                factory = statement.name
    return variable or factory


def _is_entrypoint(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    return any(_BUILDS_GRAPH.match(f"@{ast.unparse(each)}") for each in function.decorator_list)


def _is_factory(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    names = [each.arg for each in function.args.args]
    required = names[: len(names) - len(function.args.defaults)]
    return isinstance(function.body[-1], ast.Return) and set(required) <= {"config", "runtime"}


def _image_files(project: Project) -> dict[str, str]:
    existing = project.directory / "Dockerfile"
    is_for_another_image = existing.is_file() and IMAGE.encode() not in existing.read_bytes()
    return {
        ".env.example": ENV,
        "Dockerfile.sam" if is_for_another_image else "Dockerfile": dockerfile(project),
        ".dockerignore": dockerignore(project),
        ".gitignore": f".env\n{STATE_PATTERN}\n",
    }


def _ignore(directory: Path, pattern: str, *ignore_files: str) -> None:
    for name in ignore_files:
        for path in sorted(directory.glob(name)):
            text, line = path.read_bytes(), pattern.encode()
            if line not in text.splitlines():
                with path.open("ab") as file:
                    file.write((b"" if text.endswith(b"\n") else b"\n") + line + b"\n")
                click.echo(f"added   {pattern} to {path}")


def _write(directory: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        try:
            with (directory / name).open("x", encoding="utf-8", newline="\n") as file:
                file.write(text)
        except FileExistsError:
            click.echo(f"kept    {directory / name}")
        else:
            click.echo(f"created {directory / name}")
