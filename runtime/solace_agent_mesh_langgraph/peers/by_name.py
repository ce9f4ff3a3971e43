"""Calls an agent on the mesh."""

import asyncio
import contextlib
import logging
from dataclasses import replace
from typing import Any

from .. import jsontext
from ..engine.events import Event, Status
from ..engine.run import Run, active_run
from ..errors import SetupError, TaskError
from ..mesh.cancels import SUBTASK_PREFIX
from ..mesh.client import Errand, MeshClient, UnknownAgent
from ..mesh.directory import USUAL_ROUND_SECONDS, is_internal, skill_names
from ..mesh.outbound import is_stored
from ..mesh.solace import PublishError
from ..settings.peers import PeerSettings
from ..tasks import File
from . import lineage
from .call import Call, PeerError, Reply
from .retrying import attempts

log = logging.getLogger(__name__)

# Who the user is and where the request began, in SAM 1.28 and SAM 2.
_PASSED_ON = (
    *("a2aUserConfig", "authToken", "traceId", "trigger", "channel", "userUuid"),
    *("entrypointName", "entrypointUuid", "rootKind", "rootId", "rootNodeId"),
)


async def send(call: Call, run: Run | None) -> Reply:
    if not PeerSettings.from_env().allows(call.agent):
        raise PeerError(f"{call.agent} was not called: it is not in SAM_PEER_ALLOW_LIST.")
    run = _on_the_mesh(run, f"{call.agent} was not called")
    client, errand = await _client(run), _errand(call, run)
    leaving = call.agent == run.services["agent_name"] and run.services["draining"]()
    # A task that will be handed back loses nothing by waiting for another replica.
    if leaving and not (run.caller.comes_back and client.directory.get(call.agent)):
        raise PeerError(f"{call.agent} was not called: it is shutting down.")

    def on_event(event: Event) -> None:
        if isinstance(event, Status):
            run.emit(event)

    try:
        async for attempt in attempts(call.retries, _is_passing):
            with attempt:
                outcome = await client.call(errand, on_event)
    except asyncio.CancelledError:
        if not lineage.goes_on_elsewhere(run):
            client.cancel(errand)
        raise
    except PublishError as error:
        raise PeerError(f"The broker refused the message for {call.agent}: {error}") from error
    except UnknownAgent as error:
        log.warning("%s It has: %s", error, ", ".join(map(ascii, error.known)) or "none")
        raise PeerError(str(error)) from None
    except TaskError as error:
        raise PeerError(str(error)) from None
    content = outcome.content
    files = [await _opened(file, run) for file in content.files]
    ids = errand.task_id, errand.context_id, [question.id for question in outcome.questions]
    return Reply(call.agent, outcome.state, content.text, content.data, files, *ids)


async def withdraw(call: Call, run: Run) -> None:
    errand = _errand(call, run)
    (await _client(run)).cancel(replace(errand, task_id=str(errand.paused_task_id)))


async def listed_agents(expecting: str | None = None) -> list[dict[str, Any]]:
    """What a model may know of the agents that it may call."""
    run = _on_the_mesh(active_run.get(None), "Agents cannot be listed")

    async def listen() -> list[dict[str, Any]]:
        directory = (await _client(run)).directory
        await directory.find(expecting or "", USUAL_ROUND_SECONDS - directory.age)
        return directory.cards()

    loop, settings = run.finished.get_loop(), PeerSettings.from_env()
    cards = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(listen(), loop))
    return [
        {"name": card["name"], "description": card.get("description"), "skills": skill_names(card)}
        for card in cards
        if settings.allows(card["name"]) and not is_internal(card)
        if card["name"] != run.services["agent_name"]
    ]


def _on_the_mesh(run: Run | None, failure: str) -> Run:
    if run is None or "mesh" not in run.services:
        raise PeerError(
            f"{failure}: a name works only in a task that is served with a broker, as under "
            "`sam-langgraph run` or `dev`. Elsewhere, give the agent's URL."
        )
    return run


async def _client(run: Run) -> MeshClient:
    try:
        client: MeshClient = await run.services["mesh"]()
    except SetupError as error:
        log.error("Cannot call other agents: %s", error)
        raise PeerError("The broker does not let this agent call others; see its log.") from None
    return client


def _errand(call: Call, run: Run) -> Errand:
    given = lineage.properties(run)
    properties = {name: given[name] for name in _PASSED_ON if name in given}
    properties |= lineage.trace_context(run) | {
        "delegating_agent_name": run.services["agent_name"],
        "callDepth": str(call.depth) if "traceId" in given else call.depth,
        "gatewayCapabilities": _without_forms(given.get("gatewayCapabilities"), "traceId" in given),
    }
    return Errand(
        call.agent,
        call.content,
        context_id=call.context_id or call.message_id,
        user_id=run.request.user_id,
        task_id=SUBTASK_PREFIX + call.message_id,
        message_id=call.message_id,
        paused_task_id=call.answering.task_id if call.answering else None,
        metadata={
            "sessionBehavior": "PERSISTENT" if call.remember else "RUN_BASED",
            "parentTaskId": run.request.task_id,
            "function_call_id": call.tool_call_id,
            **call.intent,
        },
        properties=properties,
    )


def _without_forms(capabilities: Any, as_text: bool) -> Any:
    """The peer has to ask in words, since its form would never reach the user."""
    if isinstance(capabilities, str):
        with contextlib.suppress(ValueError):
            capabilities = jsontext.parse(capabilities)
    known = capabilities if isinstance(capabilities, dict) else {}
    changed = known | {"interactive_user_input": False}
    return jsontext.dump(changed) if as_text else changed


async def _opened(file: File, run: Run) -> File:
    """A file that cannot be read stays a reference, and the reply is not lost over it."""
    if is_stored(file) and (artifacts := run.services.get("artifacts")):
        try:
            stored = await artifacts.read(file.uri, run.request.user_id)
            return replace(stored, name=file.name)  # type: ignore[no-any-return]
        except TaskError as error:
            log.warning("Could not read a file that a peer returned: %s", error)
    return file


def _is_passing(error: BaseException) -> bool:
    return isinstance(error, PublishError) and not error.permanent
