"""`handoff()`: another agent as a node."""

import asyncio
import base64
from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableLambda

from ..auth.oauth import TokenSource
from ..engine.current import running_task
from ..graph.messages import files_in, text_for, user_message
from ..jsontext import dump
from ..tasks import Content, File
from .ask import converse, new_call
from .call import PeerError, Reply, shown_name, tool_name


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
            return update | {"messages": [as_message(reply)]}
        if not reply_key:
            raise PeerError(f"{shown_name(agent)} ended as {reply.state}: {reply.text}")
        return update

    return RunnableLambda(lambda state: asyncio.run(ask(state)), ask, name=tool_name(agent))


def as_message(reply: Reply) -> AIMessage:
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
    # The message has the task's data and text files written out; the task has them as they came.
    if task and (task.data or task.files) and last.content == user_message(task, "").content:
        return Content(task.text, task.data, task.files)
    text, files = str(last.text), []
    for file in task.files if task else ():  # as after an approval, or if the graph has edited it
        assert task
        shown = text_for(file, by_reference=task.files_by_reference)
        if shown and shown in text:
            text = text.replace(shown, "", 1).strip()
            files.append(file)
    return Content(text, files=[*files, *files_in(AIMessage(last.content))])
