"""Puts an agent together, checks it against the settings, and reports all problems at once."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from ..errors import SetupError
from ..settings.agent import AgentSettings, ContextSettings
from ..settings.config import Config
from . import inspection
from .card import UNNAMED, complete_card, describe, make_up_card, read_card, required_scopes
from .context import check_context, server_ids
from .definition import Agent, Graph
from .importing import add_to_path, import_object, import_with_module, off_loop
from .project import Project, read_project
from .project_checks import load_store_config, log_unused_keys, uses_auth
from .resolving import Resolved, resolve

if TYPE_CHECKING:
    from ..auth.handlers import AuthHandlers

log = logging.getLogger(__name__)

Mapper = Callable[[Any], Any]
CardSource = Mapping[str, Any] | str | Path | None


async def load_agents(
    settings: AgentSettings, namespace: str, context: ContextSettings | None = None
) -> list[Agent]:
    """One for each graph that AGENT_GRAPH names. Raises one `SetupError` for all problems."""
    with suppress(SetupError):  # `load_agent` reports this error, with the other problems
        log_unused_keys(read_project(settings.directory.resolve()))
    choices = _graph_choices(settings)
    agents: list[Agent] = []
    problems: list[str] = []
    for choice in choices:
        own = settings.model_copy(update={"graph": choice})
        try:
            agents.append(await load_agent(own, namespace, context, is_alone=len(choices) == 1))
        except SetupError as error:
            problems += [f"{choice}: {each}" if choices[1:] else each for each in error.problems]
    names = [agent.name for agent in agents]
    problems += [
        f"Several graphs are named {name}. Name each in a card, agent_card.GRAPH.json."
        for name in sorted({name for name in names if names.count(name) > 1})
    ]
    if problems:
        for agent in agents:
            await agent.resources.aclose()
        raise SetupError(*problems)
    return agents


def _graph_choices(settings: AgentSettings) -> list[str | None]:
    names = [name.strip() for name in (settings.graph or "").split(",") if name.strip()]
    if names == ["*"]:
        names = [graph.name for graph in read_project(settings.directory.resolve()).graphs]
    keys = settings.input_key, settings.output_key
    if names[1:] and any((settings.card, *keys, settings.input_mapper, settings.output_mapper)):
        raise SetupError(
            "AGENT_CARD, AGENT_INPUT_KEY, AGENT_OUTPUT_KEY and the mappers are for one graph, and "
            "AGENT_GRAPH names several. Unset them, or give that graph a process of its own."
        )
    return [*dict.fromkeys(names)] or [None]


async def load_agent(
    settings: AgentSettings,
    namespace: str,
    context: ContextSettings | None = None,
    *,
    is_alone: bool = True,
) -> Agent:
    """The agent in a folder. Raises one `SetupError` that lists every problem."""
    directory = settings.directory.resolve()
    if not directory.is_dir():
        raise SetupError(f"{directory} is not a folder. Name the agent's folder, or set AGENT_DIR.")
    context = context or ContextSettings.model_construct()
    draft = _Draft(settings.input_key, settings.output_key, settings.keep_state, context)
    with draft.gathering():
        draft.project = project = read_project(directory)
        entry = project.choose_graph(settings.graph)
        for folder in project.import_folders:
            add_to_path(folder)
        find_graph = partial(import_with_module, entry.reference, directory, "AGENT_GRAPH")
        source, module = await off_loop(find_graph)
        draft.graph_id = entry.name
        await draft.set_graph(source)
        draft.card_fields.append({"name": entry.name, "description": entry.description})
        draft.card_fields.append({"description": describe(project, module.__doc__)})
        if uses_auth(project):
            with draft.gathering():
                draft.auth = await off_loop(partial(_load_auth, project, settings))
        if project.store:
            draft.store_config = await off_loop(partial(load_store_config, project))
    draft.card_fields.append({"name": directory.name})

    for side, reference in (("input", settings.input_mapper), ("output", settings.output_mapper)):
        if reference:
            draft.mappers[side] = None
            with draft.gathering():
                find = partial(import_object, reference, directory, f"AGENT_{side.upper()}_MAPPER")
                draft.set_mapper(side, await off_loop(find))

    card = settings.card and directory / settings.card
    with draft.gathering():
        card = card or _card_file(directory, draft.graph_id, is_alone)
    return await draft.finish(card, namespace)


async def build_agent(
    source: object,
    card: CardSource,
    namespace: str,
    context: ContextSettings | None = None,
    *,
    input_key: str | None = None,
    output_key: str | None = None,
    keep_state: bool = False,
    input_mapper: Mapper | None = None,
    output_mapper: Mapper | None = None,
) -> Agent:
    """The agent for an object in hand. Raises one `SetupError` that lists every problem."""
    draft = _Draft(input_key, output_key, keep_state, context or ContextSettings.model_construct())
    with draft.gathering():
        await draft.set_graph(source)
    for side, mapper in (("input", input_mapper), ("output", output_mapper)):
        if mapper is not None:
            with draft.gathering():
                draft.set_mapper(side, mapper)
    return await draft.finish(card, namespace)


def _card_file(directory: Path, graph_id: str, is_alone: bool) -> Path | None:
    own, general = directory / f"agent_card.{graph_id}.json", directory / "agent_card.json"
    found = next(filter(Path.exists, (own, general)), None)
    if is_alone or found != general:
        return found
    notice = f"{general.name} is not used for one of several graphs. Write {own.name}."
    if required_scopes(read_card(general)):  # or the agent would start without them
        raise SetupError(f"{notice} Add the required scopes to it, if this graph needs them.")
    log.warning("%s", notice)
    return None


def _load_auth(project: Project, settings: AgentSettings) -> "AuthHandlers":
    from ..auth.handlers import AuthHandlers

    auth = import_object(project.auth_path, project.directory, "auth.path")
    return AuthHandlers(auth, settings.skipped_handlers)


@dataclass
class _Draft:
    """The parts of an agent that have loaded so far, and the problems with the others."""

    input_key: str | None
    output_key: str | None
    keep_state: bool
    context: ContextSettings
    graph_id: str = ""
    resolved: Resolved | None = None
    project: Project = field(default_factory=Project)
    store_config: dict[str, Any] = field(default_factory=dict)
    auth: "AuthHandlers | None" = None
    mappers: dict[str, Mapper | None] = field(default_factory=dict)  # None if it failed to load
    card_fields: list[Mapping[str, Any]] = field(default_factory=list)  # the best source first
    resources: AsyncExitStack = field(default_factory=AsyncExitStack)
    problems: list[str] = field(default_factory=list)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Notes the block's `SetupError`, so that loading goes on to find the other problems."""
        try:
            yield
        except SetupError as error:
            self.problems += [problem for problem in error.problems if problem not in self.problems]

    async def set_graph(self, source: object) -> None:
        configurable = self.context.values | server_ids(self.graph_id)
        self.resolved = await resolve(source, self.resources, configurable)
        self.card_fields.append(self.resolved.card_fields)

    def set_mapper(self, side: str, mapper: object) -> None:
        if not callable(mapper):
            raise SetupError(
                f"The {side} mapper is of type {type(mapper).__name__}. "
                "Give a function of one argument."
            )
        self.mappers[side] = mapper

    async def finish(self, source: CardSource, namespace: str) -> Agent:
        """Raises one `SetupError` for all problems, after it has closed the graph's resources."""
        resolved = self.resolved
        if resolved:
            for check in (self._check_input, self._check_output, self._check_context):
                with self.gathering():
                    check(resolved.graph)
        with self.gathering():
            tools = inspection.tools(resolved.graph) if resolved else {}
            card = make_up_card(self.card_fields, tools) if source is None else read_card(source)
            if resolved and not self.problems:
                graph, _, factory, upkeep = resolved
                takes_messages = "messages" in inspection.input_fields(graph)
                schemas = self._schemas(graph, takes_messages)
                return Agent(
                    graph,
                    complete_card(card, namespace, tools, schemas),
                    takes_messages,
                    self.input_key,
                    self.mappers.get("input"),
                    self.mappers.get("output"),
                    self.resources,
                    is_named=source is not None or card["name"] != UNNAMED,
                    project=self.project,
                    store_config=self.store_config,
                    required_scopes=required_scopes(card),
                    auth=self.auth,
                    context=self.context,
                    graph_id=self.graph_id,
                    output_key=None if self.output_key == "messages" else self.output_key,
                    keep_state=self.keep_state,
                    factory=factory.build if factory else None,
                    upkeep=upkeep,
                )
        await self.resources.aclose()
        raise SetupError(*self.problems)

    def _check_input(self, graph: Graph) -> None:
        fields = inspection.input_fields(graph)
        is_entrypoint = not hasattr(graph, "builder")  # which can take text, or any JSON
        if self.input_key and "input" in self.mappers:
            raise SetupError("AGENT_INPUT_KEY and AGENT_INPUT_MAPPER are both set. Keep one.")
        if self.input_key and fields and self.input_key not in fields:
            raise SetupError(
                f"AGENT_INPUT_KEY={self.input_key!r}, but the graph's input has these keys: "
                f"{', '.join(fields)}. Name one of them."
            )
        if not (fields or is_entrypoint or self.input_key or "input" in self.mappers):
            raise SetupError(
                "The graph's input has no `messages` key, and no other field was found. Build it "
                "on MessagesState or on a TypedDict of its fields, or set AGENT_INPUT_MAPPER."
            )

    def _check_output(self, graph: Graph) -> None:
        if self.output_key and "output" in self.mappers:
            raise SetupError("AGENT_OUTPUT_KEY and AGENT_OUTPUT_MAPPER are both set. Keep one.")
        fields = graph.output_channels  # one name, if the output declares no keys
        if self.output_key and not isinstance(fields, str) and self.output_key not in fields:
            raise SetupError(
                f"AGENT_OUTPUT_KEY={self.output_key!r}, but the graph's output has these keys: "
                f"{', '.join(fields)}. Name one of them."
            )

    def _check_context(self, graph: Graph) -> None:
        if notice := check_context(graph.context_schema, self.context):
            log.warning("%s", notice)

    def _schemas(self, graph: Graph, takes_messages: bool) -> dict[str, Any]:
        schemas = {"input": {}, "output": inspection.response_schema(graph)}
        if not takes_messages:
            schemas["input"] = inspection.input_schema(graph)
            schemas["output"] = schemas["output"] or inspection.output_schema(graph)
        # Behind a mapper, the graph's schema is not what callers send or get.
        return {
            f"{side}_schema": schema
            for side, schema in schemas.items()
            if schema and side not in self.mappers
        }


# Protections


def check_protections(agent: Agent, config: Config) -> None:
    """Raises `SetupError` if the agent asks for a protection that it would not get."""
    problems = [*_open_doors(agent, config), *_plain_storage(agent, config)]
    if problems:
        raise SetupError(*problems)


def _open_doors(agent: Agent, config: Config) -> Iterator[str]:
    http, transports = config.http, config.process.transports
    if agent.required_scopes and "solace" in transports and not config.auth.trust:
        yield (
            f"The card of {agent.name} requires scopes, which nothing proves on the mesh. Set "
            "TRUST_MANAGER_ENABLED=true here and in SAM, or SAM_TRANSPORTS=http, or take the "
            "scopes off the card."
        )
    if agent.required_scopes and "http" in transports and not (http.issuer or agent.auth):
        yield (
            f"The card of {agent.name} requires scopes, which nothing proves over HTTP. Set "
            'SAM_HTTP_OIDC_ISSUER or "auth" in langgraph.json, or take the scopes off the card.'
        )
    if "http" in transports and http.admits_strangers and not agent.required_scopes:
        yield (
            f"{http.issuer} gives a token for any audience to whoever asks, so strangers could "
            "call the agent. Name those who may in SAM_HTTP_OIDC_ALLOW, such as "
            "@example.com,role:billing, or require scopes on the card."
        )


def _plain_storage(agent: Agent, config: Config) -> Iterator[str]:
    """Even beside encrypted checkpoints, requests, replies and memories have the same text."""
    serde = getattr(agent.graph.checkpointer, "serde", None)
    wishes = {
        "LANGGRAPH_AES_KEY": config.storage.aes_key,
        '"encryption" in langgraph.json': "encryption" in agent.project.other_keys,
        "The graph's EncryptedSerializer": isinstance(serde, EncryptedSerializer),
    }
    wish = next((name for name, is_made in wishes.items() if is_made), None)
    if wish and not config.storage.allow_unencrypted:
        place = "Postgres" if config.storage.database_url else "AGENT_STATE_DIR"
        yield (
            f"{wish} asks for encryption, but the agent stores messages, replies and memories "
            f"as plain text. Put {place} and its backups on encrypted disks, and then set "
            "SAM_ALLOW_UNENCRYPTED=true."
        )
