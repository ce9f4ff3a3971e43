"""`ask_agent()` calls another agent, `handoff()` is a node for it, and `oauth_token()` logs in."""

import asyncio
import base64
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableLambda
from langgraph.types import interrupt

from ..auth.oauth import TokenEndpoint, TokenSource
from ..engine.answers import is_from_a_model
from ..engine.current import running_task
from ..engine.turn import active_turn
from ..errors import SetupError
from ..graph.for_nodes import running_files
from ..graph.interrupts.questions import ONLY_FILES
from ..graph.messages import files_in, text_for, user_message
from ..jsontext import dump, jsonable
from ..settings.group import read_secret
from ..settings.http import is_protected
from ..settings.serving import PeerSettings
from ..tasks import Content, File
from .call import PeerCall, PeerError, Reply, shown_name, tool_name
from .calling_agent import this_agent
from .exchange import exchange, transport
from .steps import in_graph, one_at_a_time, own_step, recorded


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
        us = this_agent.get(None)
        timeout = (us.settings if us else PeerSettings.from_env()).timeout
    headers = {**(headers or {}), **login}
    return PeerCall(agent, content, remember, timeout, retries, headers, renewed)


async def converse(call: PeerCall, ask_user: bool) -> Reply:
    """Makes the call. With `ask_user`, the peer's questions go to our user until it is done."""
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
    # Send no text for an answer of files alone: the peer could take our placeholder for a yes.
    text = "" if content.text == ONLY_FILES else content.text
    files = chat.of_this_message if chat else []
    return await exchange(replace(call, content=Content(text, content.data, files)))


def _left_open(call: PeerCall, question: Reply) -> AbstractContextManager[None]:
    """Notes how to cancel the peer's task, in case our own ends with the question unanswered."""
    if (turn := active_turn.get(None)) is None:
        return nullcontext()
    withdraw = partial(
        transport(call).withdraw, replace(call, content=Content(), answering=question)
    )
    return this_agent.get().asking_for_peer(turn.request.thread, question.task_id, withdraw)


def _question(reply: Reply) -> str:
    """The peer's question for our user, without its files: an interrupt cannot carry them."""
    question = f"{reply.agent} asks: {reply.text}"
    if names := ", ".join(file.name for file in reply.files):
        return f"{question}\n\nIt attached files that are not shown here: {names}"
    return question


def handoff(
    agent: str,
    *,
    text: Callable[[Any], str] | None = None,
    reply_key: str | None = None,
    remember: bool = True,
    ask_user: bool = True,
    timeout: float | None = None,
    retries: int = 4,
    token: str | TokenSource | None = None,
    headers: Mapping[str, str] | None = None,
) -> Runnable[Any, dict[str, Any]]:
    """A node that passes the user's last message to an agent and adds its answer to `messages`.

    Args:
        text: Makes the message from the state, in place of the user's last one.
        reply_key: The state key that gets the reply as a dict, for a conditional edge to read.
            A failure then lands there too, instead of failing the task.

    The other arguments are those of `ask_agent`.
    """

    async def ask(state: Any) -> dict[str, Any]:
        call = new_call(
            agent,
            Content(text(state)) if text else _last_request(state),
            remember=remember,
            timeout=timeout,
            retries=retries,
            token=token,
            headers=headers,
        )
        try:
            reply = await converse(call, ask_user)
        except PeerError as error:
            if not reply_key:
                raise
            reply = Reply(call.agent, "failed", str(error))
        update: dict[str, Any] = {reply_key: reply.as_dict()} if reply_key else {}
        if reply.state in ("completed", "input-required"):
            return update | {"messages": [_as_message(reply)]}
        if not reply_key:
            raise PeerError(f"{shown_name(agent)} ended as {reply.state}: {reply.text}")
        return update

    return RunnableLambda(lambda state: asyncio.run(ask(state)), ask, name=tool_name(agent))


def _as_message(reply: Reply) -> AIMessage:
    text = reply.text or "\n".join(map(dump, reply.data))
    if not reply.files:
        return AIMessage(text)
    blocks: list[Any] = [{"type": "text", "text": text}] if text else []
    return AIMessage(blocks + [_block(file) for file in reply.files])


def _block(file: File) -> dict[str, Any]:
    block = {"type": "file", "mime_type": file.mime_type, "extras": {"filename": file.name}}
    if file.content is None:
        return block | {"url": file.uri}
    return block | {"base64": base64.b64encode(file.content).decode()}


def _last_request(state: Any) -> Content:
    given = state.get("messages") if isinstance(state, Mapping) else getattr(state, "messages", ())
    requests = [m for m in convert_to_messages(given or ()) if isinstance(m, HumanMessage)]
    if not requests:
        raise ValueError(
            "handoff() found no message from the user in the state. "
            "Say what to send: handoff(agent, text=lambda state: ...)."
        )
    last, task = requests[-1], running_task.get(None)
    # The message has the task's data and files written out as text. Send them as they came.
    if task and (task.data or task.files) and last.content == user_message(task, "").content:
        return Content(task.text, task.data, task.files)
    text, files = str(last.text), []
    if task:  # the message differs after an approval or an edit, but may still show some files
        for file in task.files:
            shown = text_for(file, by_reference=task.files_by_reference)
            if shown and shown in text:
                text = text.replace(shown, "", 1).strip()
                files.append(file)
    return Content(text, files=[*files, *files_in(AIMessage(last.content))])


def oauth_token(name: str) -> TokenSource:
    """A `token` that comes from the OAuth2 client credentials grant, and is renewed in time.

    For the name BILLING it reads BILLING_TOKEN_URL, BILLING_CLIENT_ID, BILLING_CLIENT_SECRET or
    BILLING_CLIENT_ASSERTION_FILE, and perhaps BILLING_SCOPE and BILLING_AUDIENCE. Call it once,
    outside the nodes, so that they share the token.
    """
    prefix = f"{name.removesuffix('_')}_"
    keys = "client_id", "client_assertion_file", "scope", "audience"
    options = {key: os.environ.get(prefix + key.upper(), "").strip() or None for key in keys}
    secret = read_secret(f"{prefix}CLIENT_SECRET", os.environ)
    url = os.environ.get(f"{prefix}TOKEN_URL", "").strip()
    if not is_protected(url):
        raise SetupError(
            f"Set {prefix}TOKEN_URL to the authorization server's token endpoint. "
            "Plain http is only for loopback."
        )
    if not (options["client_id"] and (secret or options["client_assertion_file"])):
        raise SetupError(
            f"Set {prefix}CLIENT_ID, and {prefix}CLIENT_SECRET or {prefix}CLIENT_ASSERTION_FILE."
        )
    return TokenEndpoint(prefix, url, client_secret=secret, **options)
