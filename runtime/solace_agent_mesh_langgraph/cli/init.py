"""The `init` command."""

import ast
import json
import os
import re
import shlex
from pathlib import Path

import click

from ..agent.project import DEFAULT_GRAPH, FILE_NAME, Project, read_project
from ..errors import SetupError
from . import options
from .dockerfile import IMAGE, STATE_PATTERN, dockerfile, dockerignore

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

ENV = """\
# Copy to .env. In a container, localhost is the container: give the broker's own host name.
SOLACE_BROKER_URL=tcp://localhost:55555
SOLACE_BROKER_VPN=default
SOLACE_BROKER_USERNAME=default
SOLACE_BROKER_PASSWORD=default
# The same as NAMESPACE in SAM's .env.
SAM_NAMESPACE=sam-demo
"""

_BUILDS_GRAPH = re.compile(r"(?<!\bre)\.compile\(|\bcreate_\w*agent\(")
_NOT_THE_AGENT = {"build", "node_modules", "site-packages", "test", "tests"}


@click.command()
@click.argument("directory", metavar="DIR", type=options.FOLDER)
def init(directory: Path) -> None:
    """Add what DIR lacks to be an agent with an image of its own.

    A LangGraph project gets a Dockerfile that installs its packages. A folder with no graph also
    gets a working agent that needs no key. A file that is already there is left as it is, except
    that ignore files get a line for the folder that holds the conversations.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if not read_project(directory).graphs:
            _write(directory, _agent_files(directory))
        project = read_project(directory)
        _write(directory, _image_files(project))
        _ignore_state(directory)
        ignored = (directory / ".dockerignore").read_text("utf-8-sig", "replace")
    except OSError as error:
        raise SetupError(f"Cannot write in {directory}: {error.strerror}.") from None
    if not re.search(r"(?m)^(\*|(\*\*/|/|\*)*\.env\*?)\s*$", ignored):
        click.echo("\nAdd the line .env to .dockerignore, or its secrets will be in the image.")
    click.echo(f"\nTalk to it: sam-langgraph dev {shlex.quote(str(directory))}")


def _agent_files(directory: Path) -> dict[str, str]:
    files = {}
    name = directory.resolve().name  # which an agent with no card goes by already
    found = [DEFAULT_GRAPH] if (directory / "agent.py").exists() else _find_graphs(directory)
    if not found:
        words = re.findall(r"[A-Za-z0-9]+", name)
        name = "".join(word[0].upper() + word[1:] for word in words)[:59] or "MyAgent"
        card = {"name": name, "description": "Repeats what you say, and counts your messages."}
        files = {"agent.py": AGENT, "agent_card.json": json.dumps(card, indent=2) + "\n"}
        found = [DEFAULT_GRAPH]
    graphs = {
        name if len(found) == 1 else re.sub(r"\.py:|/", "_", reference): f"./{reference}"
        for reference in found
    }
    project = {"dependencies": ["."], "graphs": graphs, "env": ".env"}
    return files | {FILE_NAME: json.dumps(project, indent=2) + "\n"}


def _find_graphs(directory: Path) -> list[str]:
    """Reads the code without running it, since its packages may not be installed."""
    found = []
    for folder, inner, names in os.walk(directory):
        inner[:] = sorted(name for name in inner if name[0] != "." and name not in _NOT_THE_AGENT)
        for path in (Path(folder, name) for name in sorted(names) if name.endswith(".py")):
            if name := _graph_in(path):
                found.append(f"{path.relative_to(directory).as_posix()}:{name}")
    return found


def _graph_in(path: Path) -> str | None:
    """The last graph in a file is built from those before it. With none, a factory will do."""
    try:
        statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return None
    variable = factory = None
    for statement in (each for each in statements if _BUILDS_GRAPH.search(ast.unparse(each))):
        match statement:
            case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
                variable = name
            case ast.FunctionDef() | ast.AsyncFunctionDef() if _is_factory(statement):
                factory = statement.name
    return variable or factory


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


def _ignore_state(directory: Path) -> None:
    """Keeps users' conversations out of git, and out of an image that copies the whole folder."""
    # Podman prefers .containerignore to .dockerignore, and both engines prefer NAME.dockerignore.
    for name in ".gitignore", "*.dockerignore", "*.containerignore":
        for path in sorted(directory.glob(name)):
            text, line = path.read_bytes(), STATE_PATTERN.encode()
            if line not in text.splitlines():
                with path.open("ab") as file:
                    file.write((b"" if text.endswith(b"\n") else b"\n") + line + b"\n")
                click.echo(f"added   {STATE_PATTERN} to {path}")


def _write(directory: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        try:
            with (directory / name).open("x", encoding="utf-8", newline="\n") as file:
                file.write(text)
        except FileExistsError:
            click.echo(f"kept    {directory / name}")
        else:
            click.echo(f"created {directory / name}")
