"""The `erase` command, which removes what is stored about one user and says what it missed."""

from __future__ import annotations

import asyncio
import re
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..errors import SetupError, TaskError
from ..files import Artifacts, make_artifacts
from ..files.names import is_level
from ..settings.storage import FileSettings
from ..user_ids import AUTH_PREFIX, MESH_PREFIX, on_mesh
from . import options
from .database import administer, echo_json
from .options import some_text
from .screen import one_line

if TYPE_CHECKING:
    from ..storage.administration import Administration, StoredUser, StoreItem

OUT_OF_REACH = (
    "Logs, traces, backups and `.moved` files, and what the graph sent to models and tools.",
    "A graph's own checkpointer or store, and items of the store that the id does not name.",
    "SAM's own chat history, requests on the broker's queue, and replicas' caches until a restart.",
)


@dataclass
class Erasure:
    """What was removed, or would be."""

    agents: list[str] = field(default_factory=list)
    conversations: int = 0
    tasks: int = 0
    push_configs: int = 0
    peer_contexts: int = 0
    store_items: list[list[str]] = field(default_factory=list)  # each its namespace, then its key
    files: list[str] = field(default_factory=list)


@click.command()
@click.option(
    "--user", type=some_text, required=True, metavar="ID", help="As `tasks list` shows it."
)
@click.option("--yes", is_flag=True, help="Remove it. Without this, only say what would go.")
@options.only_agent
@options.json_result
@options.settings_directory
def erase(
    user: str, yes: bool, agent: str | None, wants_json: bool, directory: Path | None
) -> None:
    """Remove what the agents of SAM_NAMESPACE have stored about a user.

    That is tasks, conversations, push settings, the user's items in the store, and their files.
    """
    eraser = Eraser(user, agent, dry_run=not yes)
    administer(directory, eraser.run, writes=True)
    if wants_json:
        report = {"removed": asdict(eraser.found), "not_reached": eraser.not_reached}
        echo_json({"user_id": user, "dry_run": not yes, **report})
    else:
        _echo_report(eraser)
    if eraser.failure:
        raise SetupError(f"{eraser.failure} Run the command again when that is mended.")


class Eraser:
    def __init__(self, user: str, agent: str | None, *, dry_run: bool) -> None:
        self.user, self.dry_run, self._only_agent = user, dry_run, agent
        # `run` adds the ids under which agents call one another for this user.
        self._ids = {user}
        self.found = Erasure()
        self.not_reached: list[str] = []
        self.failure: TaskError | None = None

    async def run(self, admin: Administration) -> None:

        from ..engine.cancellation import cancel_all_of_user

        artifacts = make_artifacts(FileSettings.from_env(), admin.namespace)
        agents = [self._only_agent] if self._only_agent else await admin.agents()
        users = await admin.users()
        self._ids |= {on_mesh(self.user, await admin.secret(a)) for a in await admin.agents()}
        places = list(product(agents, sorted(self._ids)))
        # Cancel first, or a task that waits on a replica would store the user anew.
        if not self.dry_run:
            await asyncio.gather(*(cancel_all_of_user(admin.storage(a), u) for a, u in places))
        for agent, user in places:
            await self._erase_records(admin, agent, user, agents)
        self.found.agents = [*dict.fromkeys(self.found.agents)]
        await self._erase_store(admin, agents, users)
        for agent in () if self.dry_run else agents:
            if not await admin.scrub(agent):
                self.not_reached.append(
                    f"Scraps of deleted text in the file of the agent {agent!r}. Run the command "
                    "again when its disk has room for two copies of it, and no backup is running."
                )
        await self._erase_files(artifacts)
        self._note_namesakes(admin, users)
        self.not_reached = [*dict.fromkeys(self.not_reached), *OUT_OF_REACH]

    async def _erase_records(
        self, admin: Administration, agent: str, user: str, agents: list[str]
    ) -> None:
        records, storage = await admin.records_of(agent, user), admin.storage(agent)
        for conversation in () if self.dry_run else records.conversations:
            await storage.erase(conversation)
        self.found.agents += [agent] if records.conversations else []
        self.found.conversations += len(records.conversations)
        self.found.tasks += records.task_count
        self.found.push_configs += records.push_config_count
        self.found.peer_contexts += len(records.peers)
        self.not_reached += [
            f"The copy that the agent {peer.agent!r} keeps, as the chat {peer.context_id!r}."
            for peer in records.peers
            if peer.agent not in agents
        ]

    async def _erase_store(
        self, admin: Administration, agents: list[str], users: list[StoredUser]
    ) -> None:
        """Removes the items whose namespace or key names this user, and no other user too."""

        from ..storage.administration import as_stored

        ids = {each.user_id for each in users if admin.is_ours(each.namespace)}
        others = _graph_names(ids - set(map(as_stored, self._ids)))
        roots = set(map(admin.store_root, agents))
        known_roots = {admin.store_root(each.agent, each.namespace) for each in users}
        theirs: list[StoreItem] = []
        for item in await admin.store_items(_graph_names(self._ids)):
            path = [*item.namespace, item.key]
            is_certain = others.isdisjoint(map(as_stored, path)) and not self._is_coincidence(item)
            if item.root in roots and is_certain:
                theirs.append(item)
                self.found.store_items.append(path)
            elif item.root in roots:
                self.not_reached.append(f"The store's item {path!r}, which may be another user's.")
            elif item.root not in known_roots:
                self.not_reached.append(
                    "Items in the store of an agent that has no conversations left. "
                    "Run the command again with --agent and that agent's name."
                )
        if not self.dry_run:
            await admin.delete_store_items(theirs)

    def _is_coincidence(self, item: StoreItem) -> bool:
        """Items are often numbered, so the key "42" alone does not make one the user 42's."""
        return (
            item.key.isdecimal()
            and _graph_names(self._ids).isdisjoint(item.namespace)
            and not re.search("user|profile", item.namespace[-1], re.IGNORECASE)
        )

    async def _erase_files(self, artifacts: Artifacts | None) -> None:

        if self._only_agent:
            self.not_reached.append("Files, which all agents share. Leave out --agent for them.")
        elif not artifacts:
            self.not_reached.append("Files, since no artifact folder or bucket is set.")
        else:
            try:
                for user in filter(is_level, sorted(self._ids)):  # other ids can own no file
                    self.found.files += await artifacts.erase_user(user, dry_run=self.dry_run)
            except TaskError as error:
                self.failure = error
                self.not_reached.append("Some files, since the artifact store failed.")

    def _note_namesakes(self, admin: Administration, users: list[StoredUser]) -> None:

        from ..storage.administration import as_stored

        user, only_agent = as_stored(self.user), self._only_agent and as_stored(self._only_agent)
        for namespace, agent, user_id in users:
            if not admin.is_ours(namespace):
                if user_id == user:
                    self.not_reached.append(f"The user of this id in the namespace {namespace!r}.")
            elif user_id == user and only_agent and agent != only_agent:
                self.not_reached.append(f"What the agent {agent!r} keeps, which --agent left out.")
            elif user_id.endswith(f":{self.user}") and user_id not in self._ids:
                self.not_reached.append(f"The user {user_id!r}, who may be the same person.")


def _graph_names(user_ids: set[str]) -> set[str]:
    """The ids under which a graph may know these users."""
    bare = {each.removeprefix(AUTH_PREFIX) for each in user_ids}
    return user_ids | bare | {MESH_PREFIX + each for each in user_ids}


def _echo_report(eraser: Eraser) -> None:

    found = eraser.found
    click.echo(f"{'Would remove' if eraser.dry_run else 'Removed'}, of the user {eraser.user!r}:")
    for name, value in asdict(found).items():
        shown = ", ".join(value) or "none" if name == "agents" else value
        count = len(shown) if isinstance(shown, list) else shown
        click.echo(f"  {name.replace('_', ' '):14} {one_line(count, 1000)}")
        for each in shown if isinstance(shown, list) else ():
            click.echo(f"    {one_line(each, 1000)}")
    click.echo("Not reached:")
    for note in eraser.not_reached:
        click.echo(f"  {one_line(note, 1000)}")
    if eraser.dry_run:
        click.echo("Nothing was removed. Add --yes to remove it.")
