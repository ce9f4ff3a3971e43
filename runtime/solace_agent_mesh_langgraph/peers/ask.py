"""`ask_agent()`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from langgraph.types import interrupt

from ..jsontext import jsonable
from ..settings.peers import PeerSettings
from ..tasks import Content, File
from .call import Call, Reply
from .exchange import exchange
from .floor import taking_the_floor
from .open_questions import left_open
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
    token: str | None = None,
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
        retries: How often to try again after a passing fault.
        token: A bearer token, for a URL.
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
    token: str | None,
    headers: Mapping[str, str] | None,
) -> Call:
    login = {"Authorization": f"Bearer {token.strip()}"} if token else {}
    if timeout is None:
        timeout = PeerSettings.from_env().timeout
    return Call(agent, content, remember, timeout, retries, {**(headers or {}), **login})


async def converse(call: Call, ask_user: bool) -> Reply:
    if ask_user and in_graph():
        return await own_step(call, lambda: _until_answered(call))
    async with taking_the_floor(call) as call:
        return await exchange(call)


async def _until_answered(call: Call) -> Reply:
    """The node runs again after each interrupt, and then finds its earlier replies recorded."""
    async with taking_the_floor(call) as call:
        reply, files = await recorded(call, exchange), []
        while reply.state == "input-required":
            files += reply.files
            with left_open(call, reply):
                answer = interrupt(_question(reply))
            content = Content(answer) if isinstance(answer, str) else Content(data=[answer])
            reply = await recorded(replace(call, content=content, answering=reply), exchange)
    earlier = [file for file in dict.fromkeys(files) if file not in reply.files]
    return replace(reply, files=earlier + reply.files)


def _question(reply: Reply) -> str:
    """An interrupt cannot carry files."""
    question = f"{reply.agent} asks: {reply.text}"
    if names := ", ".join(file.name for file in reply.files):
        return f"{question}\n\nIt attached files that are not shown here: {names}"
    return question
