"""What a node or a tool can call: `current_task()`, `chat_files()` and `send_file()`."""

import logging

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config

from ..engine.current import (
    ChatFile,
    ChatFiles,
    Task,
    running_files,
    running_task,
    unfinished_turns,
)
from ..protocol.media_types import type_of
from ..tasks import File

log = logging.getLogger(__name__)


def current_task() -> Task:
    """The task that the calling node or tool works on.

    Where something else runs the graph, such as `langgraph dev`, it has only that run's ids.
    """
    if task := running_task.get(None):
        return task
    config = _unserved_run("current_task")
    known = {**config.get("metadata", {}), **config.get("configurable", {})}
    run, thread = (str(known.get(key) or "") for key in ("run_id", "thread_id"))
    user = str(known.get("langgraph_auth_user_id") or known.get("user_id") or "anonymous")
    return Task(run, thread, run, user, {}, "", [], [])


async def chat_files() -> list[ChatFile]:
    """The conversation's uploads and the files that the agent has sent, oldest first.

    In a sync tool, write `asyncio.run(chat_files())`.
    """
    chat = _running("chat_files")
    return await chat.all() if chat else []


def send_file(name: str, content: bytes | str, mime_type: str | None = None) -> None:
    """Has the file go out with the turn's answer or question. Text is sent as UTF-8."""
    chat = _running("send_file")
    if not (isinstance(name, str) and name and isinstance(mime_type, str | None)):
        raise TypeError(
            'send_file() takes a name and a type as text, like "sales.csv", "text/csv".'
        )
    if isinstance(content, str):
        content, mime_type = content.encode(), mime_type or type_of(name, "text/plain")
    elif not isinstance(content, bytes | bytearray | memoryview):
        raise TypeError(
            f"send_file() takes the content as bytes or text, not as {type(content).__name__}. "
            "Give it path.read_bytes() or buffer.getvalue()."
        )
    if chat:
        chat.outbox.add(File(name, mime_type or type_of(name), bytes(content)))
    else:
        log.warning("The file %r is not sent, because this run has no caller to get it.", name)


def _running(function: str) -> ChatFiles | None:
    """None where something else runs the graph, such as `langgraph dev`."""
    if (chat := running_files.get(None)) is None:
        _unserved_run(function)
    return chat


def _unserved_run(function: str) -> RunnableConfig:
    """The config of a run that has no task.

    While a turn runs, the caller is more likely a thread that has lost its task. Plain values
    would then mix up users or drop a file, so that is an error.
    """
    config = var_child_runnable_config.get()
    if config is None or unfinished_turns:
        raise RuntimeError(
            f"{function}() works only inside a node or tool. A graph's factory runs before the "
            "task begins: move the call into a node, or give the factory a `config` parameter, "
            "which has the user and the thread. Start a thread of your own with "
            "asyncio.to_thread() or contextvars.copy_context().run(), which pass the task on."
        )
    return config
