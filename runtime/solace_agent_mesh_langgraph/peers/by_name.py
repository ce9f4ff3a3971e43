"""Calls an agent on the mesh."""

import asyncio
import contextlib
import logging
from dataclasses import replace
from typing import Any

from .. import jsontext
from ..auth import scopes
from ..engine.channel import Event, SignIn, Status
from ..engine.turn import ActiveTurn, active_turn
from ..errors import SetupError, TaskError
from ..files import is_stored
from ..mesh.client import (
    MeshClient,
    OutgoingCall,
    UnknownAgent,
    display_name,
    is_internal,
    is_workflow,
    skill_names,
)
from ..mesh.inbound import SUBTASK_PREFIX
from ..mesh.solace import PublishError
from ..tasks import File, PeerContext
from ..user_ids import on_mesh
from .call import PeerCall, PeerError, Reply, attempts, is_url
from .calling_agent import this_agent, trace_context, user_properties

log = logging.getLogger(__name__)

# Properties that say who the user is and where the request began, in SAM 1.28 and SAM 2.
_PASSED_ON = (
    *("a2aUserConfig", "authToken", "traceId", "trigger", "channel", "userUuid"),
    *("entrypointName", "entrypointUuid", "rootKind", "rootId", "rootNodeId"),
)


SIGN_IN_SECONDS = 660  # SAM's agents give the user ten minutes


class _SignInImpossible(Exception):
    """The peer waits for a user whom its link cannot reach."""


async def send(call: PeerCall, turn: ActiveTurn | None) -> Reply:
    turn, us = _on_the_mesh(turn, f"{call.agent} was not called"), this_agent.get()
    client = await _client()
    try:
        name = await client.resolve(call.agent)
    except TaskError as error:
        raise PeerError(str(error)) from None
    card = client.directory.get(name) or {"name": name}
    if not _is_allowed(card):
        raise PeerError(f"{call.agent} was not called: it is not in SAM_PEER_ALLOW_LIST.")
    if scope := _missing_scope(card, turn):
        raise PeerError(f"{call.agent} was not called: the user lacks the scope {scope}.")
    if us.checks_scopes and not user_properties(turn).get("authToken"):
        raise PeerError(
            f"{call.agent} was not called: that needs SAM's token for the user, which a task has "
            "only with its message from the mesh."
        )
    outgoing = replace(_outgoing(call, turn), agent=name)
    leaving = name == us.agent_name and us.engine.draining
    # A call to ourselves during a drain may wait only if another replica can finish the task.
    if leaving and not (turn.channel.resumable and client.directory.get(name)):
        raise PeerError(f"{call.agent} was not called: it is shutting down.")

    # Record the context first, so deleting the chat reaches the peer's copy even after a crash.
    await us.storage.add_peer_context(turn.request, PeerContext(name, outgoing.context_id))

    def on_event(event: Event) -> None:
        if isinstance(event, Status):
            turn.emit(event)
        elif isinstance(event, SignIn):
            _forward(event, call, name, turn)

    try:
        async for attempt in attempts(call.retries, _is_transient):
            with attempt:
                outcome = await client.call(outgoing, on_event)
    except asyncio.CancelledError:
        if not turn.goes_on_elsewhere:
            client.cancel(outgoing)
        raise
    except _SignInImpossible:
        client.cancel(outgoing)
        text = f"{call.agent} needs the user to sign in, which they can do only in a chat on SAM."
        return Reply(
            call.agent, "auth-required", text, [], [], outgoing.task_id, outgoing.context_id
        )
    except PublishError as error:
        raise PeerError(f"The broker refused the message for {call.agent}: {error}") from error
    except UnknownAgent as error:
        log.warning("%s It has: %s", error, ", ".join(map(ascii, error.known)) or "none")
        raise PeerError(str(error)) from None
    except TaskError as error:
        raise PeerError(str(error)) from None
    content = outcome.content
    files = [await _opened(file, turn) for file in content.files]
    ids = outgoing.task_id, outgoing.context_id, [question.id for question in outcome.questions]
    return Reply(call.agent, outcome.state, content.text, content.data, files, *ids)


def _forward(sign_in: SignIn, call: PeerCall, peer: str, turn: ActiveTurn) -> None:
    """Shows the peer's sign-in link, and waits longer. The gateway gives the peer the result."""
    if not turn.channel.shows_sign_in:
        raise _SignInImpossible
    turn.emit(replace(sign_in, peer=peer, tool_call_id=call.tool_call_id))
    if call.deadline and not call.deadline.expired():
        enough = turn.finished.get_loop().time() + SIGN_IN_SECONDS
        call.deadline.reschedule(max(call.deadline.when() or 0, enough))


async def withdraw(call: PeerCall, turn: ActiveTurn) -> None:
    outgoing = _outgoing(call, turn)
    (await _client()).cancel(replace(outgoing, task_id=str(outgoing.paused_task_id)))


async def listed_agents(expecting: str | None = None) -> list[dict[str, Any]]:
    """What a model may know of the agents that it may call."""
    if (us := this_agent.get(None)) and us.stand_ins:
        return list(us.stand_ins.listed())
    turn = _on_the_mesh(active_turn.get(None), "Agents cannot be listed")

    async def listen() -> list[dict[str, Any]]:
        directory = (await _client()).directory
        await directory.wait_until_complete(expecting or "")
        return directory.cards()

    loop = turn.finished.get_loop()
    cards = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(listen(), loop))
    return [
        {
            "name": card["name"],
            "display_name": display_name(card),
            "description": card.get("description"),
            "skills": skill_names(card),
        }
        for card in cards
        if _is_allowed(card) and not is_internal(card) and not is_url(card["name"])
        if card["name"] != this_agent.get().agent_name and not _missing_scope(card, turn)
    ]


def is_denied(agent: str, turn: ActiveTurn) -> bool:
    """Whether the user is known to lack the scope. A name with no card may be a display name."""
    client = this_agent.get().mesh
    names = client.directory.names_for(agent) if client else []
    card = client.directory.get(names[0]) if client and len(names) == 1 else None
    return bool(card and _missing_scope(card, turn))


def _missing_scope(card: dict[str, Any], turn: ActiveTurn) -> str | None:
    """The scope that the user lacks to call the agent. SAM's agents leave this to their caller."""
    if not this_agent.get().checks_scopes:
        return None
    held = turn.request.identity.scopes if turn.request.identity else []
    accepted = scopes.to_call(card["name"], is_workflow=is_workflow(card))
    return accepted[0] if scopes.missing(held, accepted) == accepted else None


def _is_allowed(card: dict[str, Any]) -> bool:
    return any(map(this_agent.get().settings.allows, (card["name"], display_name(card))))


def _on_the_mesh(turn: ActiveTurn | None, failure: str) -> ActiveTurn:
    if turn is None or this_agent.get().mesh is None:
        raise PeerError(
            f"{failure}: a name works only in a task that is served with a broker, as under "
            "`sam-langgraph run` or `dev`. Elsewhere, give the agent's URL."
        )
    return turn


async def _client() -> MeshClient:
    client = this_agent.get().mesh
    assert client
    try:
        return await client.started()
    except SetupError as error:
        log.error("Cannot call other agents: %s", error)
        raise PeerError("The broker does not let this agent call others; see its log.") from None


def _outgoing(call: PeerCall, turn: ActiveTurn) -> OutgoingCall:
    given = user_properties(turn)
    properties = {name: given[name] for name in _PASSED_ON if name in given}
    properties |= trace_context(turn) | {
        "delegating_agent_name": this_agent.get().agent_name,
        "callDepth": str(call.depth) if "traceId" in given else call.depth,
        "gatewayCapabilities": _without_forms(given.get("gatewayCapabilities"), "traceId" in given),
    }
    return OutgoingCall(
        call.agent,
        call.content,
        context_id=call.context_id or call.message_id,
        user_id=_user_of(turn),
        task_id=SUBTASK_PREFIX + call.message_id,
        message_id=call.message_id,
        paused_task_id=call.answering.task_id if call.answering else None,
        metadata={
            "sessionBehavior": "PERSISTENT" if call.remember else "RUN_BASED",
            "parentTaskId": turn.request.task_id,
            "function_call_id": call.tool_call_id,
            **call.intent,
            **call.budget,
        },
        properties=properties,
    )


def _user_of(turn: ActiveTurn) -> str:
    return on_mesh(turn.request.user_id, this_agent.get().storage.secret)


def _without_forms(capabilities: Any, as_text: bool) -> Any:
    """The peer has to ask in words, since its form would never reach the user."""
    if isinstance(capabilities, str):
        with contextlib.suppress(ValueError):
            capabilities = jsontext.parse(capabilities)
    known = capabilities if isinstance(capabilities, dict) else {}
    changed = known | {"interactive_user_input": False}
    return jsontext.dump(changed) if as_text else changed


async def _opened(file: File, turn: ActiveTurn) -> File:
    """A file that cannot be read stays a reference, and the reply is not lost over it."""
    if is_stored(file) and (artifacts := this_agent.get().artifacts):
        try:
            await turn.ticket.make_room_for(await artifacts.size(str(file.uri), _user_of(turn)))
            stored = await artifacts.read(str(file.uri), _user_of(turn))
            return replace(stored, name=file.name)
        except TaskError as error:
            log.warning("Could not read a file that a peer returned: %s", error)
    return file


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, PublishError) and not error.permanent
