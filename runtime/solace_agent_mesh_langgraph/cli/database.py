"""The `tasks` and `backup` commands, and the way of an operator's command to the database.

They work beside running agents, and import no graph. The storage is imported inside the
functions, since it loads parts of LangGraph that `--help` does not need.
"""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import click

from ..agent.project import load_environment
from ..auth.masking import mask
from ..concurrency import new_event_loop
from ..errors import SetupError
from ..jsontext import dump, jsonable
from ..settings.environment import env_str
from ..settings.serving import MeshSettings
from ..settings.storage import StorageSettings
from ..tasks import CancelOrder, Content, Requester, State, TurnRecord
from . import options
from .options import some_text
from .screen import harmless, one_line, step_lines

if TYPE_CHECKING:
    from ..storage.administration import Administration, TaskSummary

T = TypeVar("T")

STATES = ("submitted", "working", "superseded", *get_args(State))
MAX_TEXT = 10_000
STILL_OPEN = 3  # an exit code
_COLUMNS = ("task_id", "state", "changed_at", "agent", "user_id")

_task_id = click.argument("task_id", metavar="ID", type=some_text)
_user = click.option("--user", type=some_text, metavar="ID", help="Only this user's tasks.")


@click.group()
def tasks() -> None:
    """List, show and cancel the tasks that agents have stored."""


@tasks.command("list")
@click.option("--state", type=click.Choice(STATES), help="Only tasks in this state.")
@click.option("--context", type=some_text, metavar="ID", help="Only this conversation's tasks.")
@click.option("--limit", type=click.IntRange(1, 10**9), default=50, show_default=True, metavar="N")
@_user
@options.only_agent
@options.json_result
@options.settings_directory
def list_tasks(
    state: str | None,
    context: str | None,
    limit: int,
    user: str | None,
    agent: str | None,
    wants_json: bool,
    directory: Path | None,
) -> None:
    """List the tasks that changed last."""

    async def read(admin: Administration) -> list[TaskSummary]:
        agents = await _agents(admin, agent)
        return await admin.tasks(
            agents, user_id=user, context_id=context, state=state, limit=limit + 1
        )

    found = administer(directory, read, writes=False)
    listed = [_fields(task) for task in found[:limit]]
    if wants_json:
        echo_json(listed)
    elif listed:
        heading = [name.partition("_")[0].upper() for name in _COLUMNS]
        _echo_table([heading, *([task[name] for name in _COLUMNS] for task in listed)])
    else:
        click.echo("No tasks.", err=True)
    if found[limit:]:
        click.echo(f"There are more than {limit}. Raise --limit to see them.", err=True)


@tasks.command()
@_task_id
@click.option(
    "--steps", is_flag=True, help="Add each node, model call and tool call, and the error."
)
@_user
@options.only_agent
@options.json_result
@options.settings_directory
def show(
    task_id: str,
    steps: bool,
    user: str | None,
    agent: str | None,
    wants_json: bool,
    directory: Path | None,
) -> None:
    """Show a task, with its messages and replies."""

    async def read(admin: Administration) -> tuple[TaskSummary, list[TurnRecord]]:
        if not (task := await _find(admin, await _agents(admin, agent), task_id, user)):
            raise click.ClickException(
                "No such task is stored. One from the mesh has no record until it first runs."
            )
        turns, owner = await admin.storage(task.agent).turns(task_id), _owner(task)
        return task, [turn for turn in turns if owner.owns(turn.request)]

    task, records = administer(directory, read, writes=False)
    turns = [_turn_fields(turn) | (_step_fields(turn) if steps else {}) for turn in records]
    if wants_json:
        echo_json(_fields(task) | {"turns": turns})
        return
    _echo_table(list(_fields(task).items()))
    for turn, record in zip(turns, records, strict=True):
        click.echo(f"\n{turn['sent_at']}  {turn['state']}, attempts: {turn['attempts']}")
        for mark, content in ((">", turn["message"]), ("<", turn["reply"])):
            for line in _lines(content) if content else ():
                click.echo(f"{mark} {harmless(line)}")
        if steps:
            click.echo("\n".join(["", *step_lines(record.steps)]))
    if not steps and any(record.steps.traceback for record in records):
        click.echo("\nAdd --steps to see where and why it failed.", err=True)


@tasks.command()
@_task_id
@_user
@options.only_agent
@options.json_result
@options.settings_directory
def cancel(
    task_id: str, user: str | None, agent: str | None, wants_json: bool, directory: Path | None
) -> None:
    """Cancel a running, waiting or paused task, and tell its caller.

    Exits 1 if there is no such task or it has ended otherwise, and 3 if the cancel is stored but no
    replica has acted on it yet.
    """
    from ..engine.cancellation import cancel_from_outside

    async def work(admin: Administration) -> TaskSummary | None:
        agents = await _agents(admin, agent)
        task = await _find(admin, agents, task_id, user)
        if task and task.state not in ("submitted", "working", "input-required"):
            return task
        # Tell every agent of a task that has no record, since it may wait on any one's replica.
        agents, owner = ([task.agent], _owner(task)) if task else (agents, Requester(None, user))
        order = CancelOrder(task_id, owner)
        jobs = [asyncio.create_task(cancel_from_outside(admin.storage(a), order)) for a in agents]
        for job in asyncio.as_completed(jobs):
            if await job:
                break
        for other in jobs:
            other.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)
        return await _find(admin, agents, task_id, owner.user_id)

    if not (task := administer(directory, work, writes=True)):
        raise click.ClickException(
            "No replica has such a task. If it is still on the broker's queue, the replicas that "
            "run now will cancel it when it comes."
        )
    if wants_json:
        echo_json(_fields(task))
    if task.state in ("submitted", "working"):
        click.echo("The cancel is stored. The next replica to take the task will end it.", err=True)
        raise click.exceptions.Exit(STILL_OPEN)
    if task.state != "canceled":
        raise click.ClickException(f"Nothing was canceled: the task is {task.state}.")
    if not wants_json:
        click.echo("Canceled.")


@click.command()
@click.argument("target", metavar="FOLDER", type=options.FOLDER)
@options.settings_directory
def backup(target: Path, directory: Path | None) -> None:
    """Copy the embedded databases in AGENT_STATE_DIR to FOLDER, while their agents run.

    To restore them, put the copies in an empty AGENT_STATE_DIR.
    """
    from ..storage.sqlite import files

    settings, folder = _read_settings(directory)
    if settings.database_url:
        raise SetupError(
            "With SAM_DATABASE_URL the agent's data is in Postgres. Back it up with: "
            'pg_dump --format=custom --file=agents.dump "$SAM_DATABASE_URL"'
        )
    for path in files.agents_in(folder).values():
        files.back_up(path, target / path.name)
        click.echo(target / path.name)


def _read_settings(directory: Path | None) -> tuple[StorageSettings, Path]:
    """The storage's settings, and the folder of the embedded databases."""

    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    load_environment(directory)
    settings = StorageSettings.from_env()
    return settings, settings.folder(directory or Path(env_str("AGENT_DIR", ".")))


def administer(
    directory: Path | None, work: Callable[[Administration], Awaitable[T]], *, writes: bool
) -> T:
    """Connects to the database that the settings name, and gives the result of `work`."""
    from ..storage import make_administration

    settings, folder = _read_settings(directory)
    namespace = MeshSettings.from_env().namespace

    async def connected() -> T:
        administration = make_administration(settings, namespace, folder)
        async with administration.connected(writes=writes):
            return await work(administration)

    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(connected())


def echo_json(value: object) -> None:
    """Prints only ASCII, so that no stored text can steer a terminal."""
    click.echo(json.dumps(value, indent=2))


async def _agents(admin: Administration, named: str | None) -> list[str]:

    from ..storage.administration import as_stored

    known = await admin.agents()
    if not known or (named and as_stored(named) not in known):
        whose = f"for the agent {named!r} " if named else ""
        click.echo(f"Nothing is stored {whose}under SAM_NAMESPACE={admin.namespace}.", err=True)
    return [named] if named else known


async def _find(
    admin: Administration, agents: list[str], task_id: str, user: str | None
) -> TaskSummary | None:
    """Fails if several tasks have this id, as they can since callers on the mesh choose ids."""
    found = await admin.tasks(agents, task_id=task_id, user_id=user)
    if len(owners := {f"--agent {task.agent!a} --user {task.user_id!a}" for task in found}) > 1:
        choices = "\n  ".join(sorted(owners))
        raise click.ClickException(f"Several tasks have this id. Add one of these:\n  {choices}")
    return found[0] if found else None


def _owner(task: TaskSummary) -> Requester:
    return Requester(task.transport, task.user_id)


def _fields(task: TaskSummary) -> dict[str, Any]:
    return asdict(task) | {"changed_at": _time(task.changed_at)}


def _turn_fields(turn: TurnRecord) -> dict[str, Any]:
    """Leaves out the metadata and the route, where a caller may have put a credential."""
    return {
        "sent_at": _time(turn.request.sent_at),
        "ended_at": turn.outcome and _time(turn.outcome.ended_at),
        "state": turn.state,
        "attempts": turn.attempts,
        "message": _masked(turn.request.content),
        "reply": turn.outcome and _masked(turn.outcome.content),
    }


def _step_fields(turn: TurnRecord) -> dict[str, Any]:
    return {"steps": [*map(asdict, turn.steps.kept)], "traceback": turn.steps.traceback or None}


def _masked(content: Content) -> Any:

    files = [file.name for file in content.files]
    return mask({"text": content.text, "data": jsonable(content.data), "files": files}, MAX_TEXT)


def _lines(content: dict[str, Any]) -> Iterable[str]:

    yield from content["text"].splitlines()
    yield from (f"[{kind}] {dump(content[kind])}" for kind in ("data", "files") if content[kind])


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _echo_table(rows: Sequence[Sequence[str]]) -> None:

    cells = [[one_line(cell, 300) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
