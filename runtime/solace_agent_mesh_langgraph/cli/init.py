"""The `init` command."""

import json
import re
import shlex
from pathlib import Path

import click

from ..errors import SetupError
from . import options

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

DOCKERFILE = """\
ARG BASE_IMAGE=solace-agent-mesh-langgraph:latest
FROM ${BASE_IMAGE}
# For further packages:
# COPY requirements.txt .
# RUN pip install -r requirements.txt
COPY agent.py agent_card.json /agent/
"""


@click.command()
@click.argument("directory", metavar="DIR", type=options.FOLDER)
def init(directory: Path) -> None:
    """Write a working agent into DIR.

    It needs no key. A file that is already there is left as it is.
    """
    words = re.findall(r"[A-Za-z0-9]+", directory.resolve().name)
    name = "".join(word[0].upper() + word[1:] for word in words)[:59] or "MyAgent"
    card = {"name": name, "description": "Repeats what you say, and counts your messages."}
    project = {"dependencies": ["."], "graphs": {name: "./agent.py:graph"}, "env": ".env"}
    files = {
        "agent.py": AGENT,
        "agent_card.json": json.dumps(card, indent=2) + "\n",
        ".env.example": ENV,
        "Dockerfile": DOCKERFILE,
        "langgraph.json": json.dumps(project, indent=2) + "\n",
    }
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            click.echo(f"{_create(directory / file, text):7} {directory / file}")
    except OSError as error:
        raise SetupError(f"Cannot write in {directory}: {error.strerror}.") from None
    click.echo(f"\nTalk to it: sam-langgraph dev {shlex.quote(str(directory))}")


def _create(path: Path, text: str) -> str:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return "kept"
    return "created"
