"""The agent as a whole process: environment, logs, signals and exit code."""

import asyncio
import atexit
import logging
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from ..agent.definition import Agent
from ..agent.loading import check_protections, load_agents
from ..agent.project import load_environment, read_project
from ..concurrency import new_event_loop
from ..errors import SetupError
from ..settings.agent import AgentSettings
from ..settings.config import Config
from ..settings.serving import MeshSettings
from ..telemetry.logs import start_logs
from . import node_threads, signals
from .garbage import Collector
from .runtime import Runtime

log = logging.getLogger(__name__)

Loader = Callable[[], Awaitable[tuple[list[Agent], Config]]]


async def load(
    directory: Path | None, *, for_callers: bool = True, **given: Any
) -> tuple[list[Agent], Config]:
    """Loads the settings and the agents, and reports all their problems in one `SetupError`.

    Unless the agents are loaded `for_callers`, they need not have the protections they ask for.
    """
    problems: list[str] = []
    namespace, context = MeshSettings.model_construct().namespace, None
    try:
        config = Config.from_env(has_own_auth=_has_own_auth(directory), **given)
        namespace, context = config.mesh.namespace, config.context
    except SetupError as error:
        problems += error.problems
    try:
        settings = AgentSettings.from_env(**({"directory": directory} if directory else {}))
        agents = await load_agents(settings, namespace, context)
    except SetupError as error:
        problems += error.problems
    if not problems and agents[1:] and config.mesh.queue_name:
        problems.append("SAM_QUEUE_NAME is for one agent, and AGENT_GRAPH names several. Unset it.")
    if problems:
        raise SetupError(*problems)
    for agent in agents if for_callers else ():
        check_protections(agent, config)
    return agents, config


def _has_own_auth(directory: Path | None) -> bool:
    with suppress(SetupError):  # loading the agent reports it
        return bool(read_project(directory or AgentSettings.from_env().directory).auth_path)
    return False


def run_directory(directory: Path | None) -> NoReturn:
    """The `run` command."""

    async def load_directory() -> tuple[list[Agent], Config]:
        load_environment(directory)
        start_logs()
        return await load(directory)

    try:
        run_to_end(new_event_loop(), serve_until_signalled(load_directory))
    except SetupError as error:
        for problem in error.problems:
            log.error("%s", problem)
        _exit(1)
    _exit(0)


def run_to_end(loop: asyncio.AbstractEventLoop, main: Awaitable[object]) -> None:
    """Runs the loop again after a node's `sys.exit()`, which then fails only that node's task."""
    task = asyncio.ensure_future(main, loop=loop)
    while not task.done():
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_until_complete(task)
    task.result()


async def serve_until_signalled(loader: Loader) -> None:
    with signals.exiting_at_once():
        runtime = Runtime(*await loader())
        with signals.draining(stop := asyncio.Event()):
            runtime.add_observer(Collector().observe)
            await runtime.serve(stop)


def exit_if_a_node_lingers() -> None:
    """Exits if a sync node still runs. Close the loop first, which ends the idle threads."""
    for thread in threading.enumerate():
        if thread.name.startswith(node_threads.NAME):
            thread.join(0.5)
            if thread.is_alive():
                _exit(0)


def _exit(code: int) -> NoReturn:
    """Flushes and exits at once. A normal exit would wait for sync nodes that still run."""
    if tracers := sys.modules.get("langchain_core.tracers.langchain"):
        tracers.wait_for_all_tracers()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code)
