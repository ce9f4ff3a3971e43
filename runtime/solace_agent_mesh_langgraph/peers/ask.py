"""`ask_agent()`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from langgraph.types import interrupt

from ..auth.oauth import TokenSource
from ..engine.answers import is_from_a_model
from ..engine.current import running_files
from ..engine.turn import active_turn
from ..graph.interrupts.questions import ONLY_FILES
from ..jsontext import dump, jsonable
from ..settings.serving import PeerSettings
from ..tasks import Content, File
from .call import PeerCall, Reply
from .calling_agent import calling_agent
from .exchange import exchange, transport
from .one_at_a_time import one_at_a_time
from .steps import in_graph, own_step, recorded


async def ask_agent(
    agent: str,
    text: str = "",
    *,
    data: Sequence[Any] | Mapping[str, Any] = (),
    files: Sequence[File] = (),
    remember: bool = True,
    ask_user: bool = False,
    answering: Reply | None = None,
    timeout: float | None = None,
    retries: int = 4,
    token: str | TokenSource | None = None,
    headers: Mapping[str, str] | None = None,
) -> Reply:
    """Asks an agent, named as on the mesh or by its URL, and waits for its reply.

    In a sync node, write `asyncio.run(ask_agent(...))`.

    Args:
        data: One JSON object, or a list of them.
        remember: Whether to go on with this conversation's earlier calls to that agent.
        ask_user: Whether to put the agent's questions to our user, with `interrupt()`.
        answering: The `input-required` reply that this message answers.
        timeout: Seconds for the whole call; SAM_PEER_TIMEOUT_SECONDS by default.
        retries: How often to try again after a transient fault.
        token: A bearer token or an `oauth_token()`, for a URL.
        headers: Further HTTP headers, for a URL.

    Raises:
        PeerError: No reply came. A reply whose `state` is "failed" is returned, not raised.
    """
    if isinstance(data, str | bytes):
        raise TypeError("data takes a dict or a list of dicts. Give a string as the text.")
    if isinstance(files, File) or not all(isinstance(each, File) for each in files):
        raise TypeError("files takes a list of File, from solace_agent_mesh_langgraph.peers.")
    parts = list(data) if isinstance(data, Sequence) else [data]
    call = new_call(
        agent,
        Content(str(text), jsonable(parts), list(files)),
        remember=remember,
        timeout=timeout,
        retries=retries,
        token=token,
        headers=headers,
    )
    return await converse(replace(call, answering=answering), ask_user)


def new_call(
    agent: str,
    content: Content,
    *,
    remember: bool,
    timeout: float | None,
    retries: int,
    token: str | TokenSource | None,
    headers: Mapping[str, str] | None,
) -> PeerCall:
    fixed, renewed = (None, token) if isinstance(token, TokenSource) else (token, None)
    login = {"Authorization": f"Bearer {fixed.strip()}"} if fixed else {}
    if timeout is None:
        caller = calling_agent.get(None)
        timeout = (caller.settings if caller else PeerSettings.from_env()).timeout
    headers = {**(headers or {}), **login}
    return PeerCall(agent, content, remember, timeout, retries, headers, renewed)


async def converse(call: PeerCall, ask_user: bool) -> Reply:
    if ask_user and in_graph():
        return await own_step(call, lambda: _until_answered(call))
    async with one_at_a_time(call) as call:
        return await exchange(call)


async def _until_answered(call: PeerCall) -> Reply:
    """The node runs again after each interrupt, and then finds its earlier replies recorded."""
    async with one_at_a_time(call) as call:
        reply, files = await recorded(call, exchange), []
        while reply.state == "input-required":
            files += reply.files
            with _left_open(call, reply):
                answer = interrupt(_question(reply))
            text = str(answer) if isinstance(answer, str) else dump(answer)
            content = Content(data=[answer]) if isinstance(answer, dict) else Content(text)
            turn = active_turn.get(None)
            by_model = turn is not None and is_from_a_model(turn.request)
            answered = replace(call, content=content, answering=reply, by_model=by_model)
            reply = await recorded(answered, _answer_with_files)
    earlier = [file for file in dict.fromkeys(files) if file not in reply.files]
    return replace(reply, files=earlier + reply.files)


async def _answer_with_files(call: PeerCall) -> Reply:
    """Adds the files of the user's answer only now: a later turn finds the call by its words."""
    chat, content = running_files.get(None), call.content
    # The peer must see for itself that the user wrote nothing, or it could take that for a yes.
    text = "" if content.text == ONLY_FILES else content.text
    files = chat.of_this_message if chat else []
    return await exchange(replace(call, content=Content(text, content.data, files)))


def _left_open(call: PeerCall, question: Reply) -> AbstractContextManager[None]:
    if (turn := active_turn.get(None)) is None:
        return nullcontext()
    withdraw = partial(
        transport(call).withdraw, replace(call, content=Content(), answering=question)
    )
    return calling_agent.get().asking_for_peer(turn.request.thread, question.task_id, withdraw)


def _question(reply: Reply) -> str:
    """The peer's question for our user, without its files: an interrupt cannot carry them."""
    question = f"{reply.agent} asks: {reply.text}"
    if names := ", ".join(file.name for file in reply.files):
        return f"{question}\n\nIt attached files that are not shown here: {names}"
    return question
