"""The `check` command, which loads an agent and prints its problems or what was chosen for it.

Most imports are inside the functions, so that `check --help` loads no LangGraph.
"""

import asyncio
import contextlib
import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..agent.project import load_environment
from ..errors import SetupError
from . import options

if TYPE_CHECKING:
    from ..agent.definition import Agent
    from ..settings.config import Config


@click.command()
@options.directory
def check(directory: Path | None) -> None:
    """Report every problem in the graph, card and settings.

    It imports the agent in DIR, but connects to no broker or database. Exits 1 on a problem.
    """
    from ..agent import project_checks
    from ..telemetry.logs import start_logs

    load_environment(directory)
    start_logs()
    logging.getLogger(project_checks.__name__).disabled = True  # the summary says the same
    with contextlib.redirect_stdout(sys.stderr):
        summary = asyncio.run(_summary(directory))
    click.echo(summary)


async def _summary(directory: Path | None) -> str:
    from ..agent.project_checks import notes, warnings
    from ..app.process import load
    from ..settings.serving import PeerSettings
    from ..storage.sqlite.files import check_writable

    problems: list[str] = []
    try:
        agents, config = await load(directory)
        for agent in agents:
            await agent.resources.aclose()
            if "solace" in config.process.transports:
                config.mesh.queues_for(agent.name)
            if config.storage.database_url:
                agent.require_name()
            else:
                check_writable(config.storage.folder(agent.project.directory))
    except SetupError as error:
        problems += error.problems
    for read in (PeerSettings.from_env, _check_artifacts):
        try:
            read()
        except SetupError as error:
            problems += error.problems
    if problems:
        raise SetupError(*dict.fromkeys(problems))
    lines = [line for agent in agents for line in _facts(agent, config)]
    if remarks := [*warnings(agent.project), *notes(agent.project)]:
        lines += ["About langgraph.json:", *(f"  {remark}" for remark in remarks)]
    return "\n".join(lines)


def _check_artifacts() -> None:
    from ..files import make_artifacts
    from ..files.blobs import FolderStorage
    from ..settings.serving import MeshSettings
    from ..settings.storage import FileSettings

    settings, namespace = FileSettings.from_env(), MeshSettings.model_construct().namespace
    with contextlib.suppress(SetupError):  # loading the agent reports it
        namespace = MeshSettings.from_env().namespace
    make_artifacts(settings, namespace)
    if not (base := settings.directory):
        return
    # Files go below the folder that SAM has made for the namespace, if there is one.
    roots = [base.joinpath(*each.root) for each in FolderStorage(base).layouts(namespace)]
    for folder in [root for root in roots if root != base and os.path.isdir(root)] or [base]:  # noqa: PTH112
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise SetupError(
                f"SAM_ARTIFACT_DIR: cannot write in {folder}: {error.strerror}. Mount it writable, "
                "and run the agent as SAM's user or in a group that may write there."
            ) from None


def _facts(agent: "Agent", config: "Config") -> list[str]:
    from ..graph.beginning import keeps_state
    from ..graph.guards import StreamPolicy

    streaming, held = StreamPolicy(agent, config.engine.stream).describe()
    facts = {
        "input": _input(agent),
        "answer": _answer(agent),
        "remembers": "all its state" if keeps_state(agent) else "only a history of messages",
        "skills": ", ".join(skill["name"] for skill in agent.card["skills"]) or "none",
        "transports": ", ".join(sorted(config.process.transports)),
        "namespace": config.mesh.namespace,
        "queue": config.mesh.queue_type
        or "shared (durable), or temporary if the broker forbids it",
        "storage": "Postgres"
        if config.storage.database_url
        else f"SQLite, in {config.storage.folder(agent.project.directory)}",
        "files": config.files.directory or config.files.bucket or "inline, with no store",
        "streams": ", ".join(streaming) or "nothing, so the answer comes whole",
    }
    rows = [*facts.items(), *(("holds", line) for line in held)]
    lines = [f"  {name:11} {value}" for name, value in rows]
    return [f"{agent.name} has no problems.", *lines]


def _input(agent: "Agent") -> str:
    from ..agent.inspection import input_fields
    from ..graph.keys import input_key

    key, fields = input_key(agent), input_fields(agent.graph)
    if agent.input_mapper:
        return "what the input mapper makes"
    if agent.takes_messages and not agent.input_key:
        return f"messages and {key}" if key else "messages"
    if key:
        return f"{key}, or a JSON object"
    return f"a JSON object of {', '.join(fields)}" if fields else "the entrypoint's argument"


def _answer(agent: "Agent") -> str:
    from ..graph.keys import answer_keys, result_keys
    from ..graph.outputs import BESIDE_A_REPLY

    if agent.output_mapper:
        return "what the output mapper makes"
    chosen = answer_keys(agent)
    results = ", or else ".join(chosen) or ", ".join(result_keys(agent))
    if agent.output_key or "messages" not in agent.graph.output_channels:
        return results or "what the graph returns"
    link = " and " if all(map(BESIDE_A_REPLY.fullmatch, chosen)) else ", or else "
    return link.join(filter(None, ["messages", results]))
