"""Sends one message and waits for its reply.

Within a served task, a call also gets ids that survive a crash, counts against the limits on depth
and number, shows in SAM's Activity view, and ends when the task does.
"""

import asyncio
import secrets
import uuid
from collections import Counter, OrderedDict
from dataclasses import replace
from importlib import import_module
from typing import Any, Protocol, cast
from weakref import WeakKeyDictionary

from ..engine import answers
from ..engine.channel import ModelResult, ToolCall, ToolResult
from ..engine.turn import ActiveTurn, active_fence, active_turn
from ..graph.stream.activity import WITHHELD
from ..tasks import MAX_CALL_DEPTH, Request
from .call import PeerCall, PeerError, Reply, digest, tool_name
from .calling_agent import this_agent
from .steps import position

# A task keeps its slot this long, so that quick calls still count against the concurrency limit.
LEND_SLOT_AFTER_SECONDS = 0.5

_sent: WeakKeyDictionary[ActiveTurn, Counter[str]] = WeakKeyDictionary()

BUDGET_KEY = "callBudget"  # in a message's metadata
REMEMBERED_REQUESTS = 2000
MAX_PROCESSES = 64
MAX_NAME_LENGTH = 32

_THIS_PROCESS = secrets.token_hex(4)
_calls: OrderedDict[str, Counter[str]] = OrderedDict()  # by request, then by process


class PeerTransport(Protocol):
    async def send(self, call: PeerCall, turn: ActiveTurn | None) -> Reply: ...

    async def withdraw(self, call: PeerCall, turn: ActiveTurn) -> None:
        """Cancels the paused task that the call would answer."""


def transport(call: PeerCall) -> PeerTransport:
    """The module `by_url` or `by_name`, loaded on first use, or a test's stand-ins."""
    if (us := this_agent.get(None)) and us.stand_ins:
        return cast(PeerTransport, us.stand_ins)
    return cast(PeerTransport, import_module(".by_url" if call.by_url else ".by_name", __package__))


async def exchange(call: PeerCall) -> Reply:
    turn = active_turn.get(None)
    if turn is None:
        return await _send(_with_ids(call, None), None)
    # A sync node has a loop of its own, and the connection belongs to the runtime's.
    work = asyncio.run_coroutine_threadsafe(_as_step(turn, call), turn.finished.get_loop())
    return await asyncio.wrap_future(work)


async def _as_step(turn: ActiveTurn, call: PeerCall) -> Reply:
    call = _with_ids(call, turn)
    if call.depth > MAX_CALL_DEPTH:
        raise PeerError(
            f"{call.agent} was not called: agents have already called each other {MAX_CALL_DEPTH} "
            "levels deep. Look for a cycle."
        )
    if turn.stop_reason or any(end.done() for end in _ends(turn)):
        raise PeerError(f"{call.agent} was not called: the task has stopped.")
    limit = this_agent.get().settings.max_calls
    if (spent := _spend(turn.request, limit)) is None:
        raise PeerError(
            f"{call.agent} was not called: the request has already led to {limit} calls between "
            "agents. Look for a cycle, or raise SAM_MAX_PEER_CALLS."
        )
    call = replace(call, budget=spent)
    if call.tool_call_id:
        return await _wait_for_reply(turn, call)
    # Show neither the message nor the reply, since a guard may yet censor them.
    step = ToolCall(f"call_{call.message_id}", tool_name(call.target), {})
    # SAM's Activity view draws a sub-task only under a model's tool call, so report such a call.
    turn.emit(ModelResult("graph", "", [step], None))
    turn.emit(step)
    result: object = {"error": "no reply"}
    try:
        reply = await _wait_for_reply(turn, replace(call, tool_call_id=step.id))
        result = {"state": reply.state, "text": WITHHELD}
        return reply
    finally:
        turn.emit(ToolResult(step.id, step.name, result))


async def _wait_for_reply(turn: ActiveTurn, call: PeerCall) -> Reply:
    sending = asyncio.create_task(_send(call, turn))
    ends = [sending, *_ends(turn)]
    try:
        await asyncio.wait(
            ends, timeout=LEND_SLOT_AFTER_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )
        if not any(end.done() for end in ends):
            async with turn.ticket.waiting_for_peer():
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if not sending.done():
            raise PeerError(f"The call to {call.agent} was dropped: the task has stopped.")
        return sending.result()
    finally:
        if sending.cancel():
            await asyncio.wait([sending])


def _ends(turn: ActiveTurn) -> list[asyncio.Future[Any]]:
    """A sync node is not cancelled with its attempt or its task, so its calls watch for both."""
    return [active_fence.get().stopped, turn.finished]


async def _send(call: PeerCall, turn: ActiveTurn | None) -> Reply:
    # Load `by_url` on a thread, since the first import of the A2A SDK would hold up the loop.
    way = await asyncio.to_thread(transport, call) if call.by_url else transport(call)
    try:
        async with asyncio.timeout(call.timeout) as deadline:
            return await way.send(replace(call, deadline=deadline), turn)
    except TimeoutError:
        raise PeerError(f"{call.agent} did not answer within {call.timeout:g} seconds.") from None


def _user_message(request: Request) -> str:
    """The latest message of the person behind the request, however many agents lie between."""
    is_nobodys = request.route.get("unattended")
    return request.context_id if is_nobodys else answers.user_message(request) or request.turn_id


def _with_ids(call: PeerCall, turn: ActiveTurn | None) -> PeerCall:
    here = position()
    if turn:
        us = this_agent.get().agent_name
        # A node that runs again after a crash comes to the same id, and the peer sees a repeat.
        said = digest(us, turn.request.thread, here.get("checkpoint_ns"), call.fingerprint)
        sent = _sent.setdefault(turn, Counter())
        sent[said] += 1
        message_id = digest(said, sent[said])
        conversation = digest(us, turn.request.thread)
    else:
        message_id = uuid.uuid4().hex
        conversation = here.get("thread_id")  # type: ignore[assignment]
    # Never use our own context: a call back to this agent would wait for its caller's turn.
    remembered, one_off = (
        str(uuid.UUID(digest(str(source), call.agent))) for source in (conversation, message_id)
    )
    context_id: str | None = remembered if call.remember and conversation is not None else one_off
    if call.answering:  # an answer goes to the context that asked
        context_id = call.answering.context_id
    return replace(
        call,
        message_id=message_id,
        context_id=context_id,
        remember=context_id == remembered,
        user_message=_user_message(turn.request) if turn else None,
        depth=(turn.channel.call_depth if turn else 0) + 1,
    )


def _spend(request: Request, limit: int) -> dict[str, Any] | None:
    """Counts one call. Gives its metadata, or None if the budget is used up. 0 is no limit.

    The budget covers all calls that one request leads to, however many agents make them. Each call
    names the first request, and how many calls each process is known to have made for it. A
    process keeps the highest counts that it has seen, so agents need no round trip to agree.
    """
    root, known = _inherited(request)
    calls = _calls[root] = _calls.pop(root, Counter()) | known
    if len(_calls) > REMEMBERED_REQUESTS:
        _calls.popitem(last=False)
    if 0 < limit <= calls.total():
        return None
    calls[_THIS_PROCESS] += 1
    return {BUDGET_KEY: {"root": root, "calls": dict(calls.most_common(MAX_PROCESSES))}}


def _inherited(request: Request) -> tuple[str, Counter[str]]:
    match request.metadata.get(BUDGET_KEY):
        case {"root": str(root), "calls": dict(calls)} if len(calls) <= MAX_PROCESSES:
            # The A2A SDK carries every number as a float.
            counts = {
                k[:MAX_NAME_LENGTH]: int(n) for k, n in calls.items() if isinstance(n, int | float)
            }
            return root[:MAX_NAME_LENGTH], Counter(counts)
    return request.turn_id, Counter()
