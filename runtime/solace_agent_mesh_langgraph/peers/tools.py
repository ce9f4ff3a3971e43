"""`agent_tools()`: other agents as tools for a model."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any

from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, ToolException
from pydantic import BaseModel, Field

from ..auth.oauth import TokenSource
from ..engine.current import running_task
from ..engine.turn import active_turn
from ..jsontext import dump
from ..services import current_services
from ..tasks import Content, File
from .ask import converse, new_call
from .call import PeerError, Reply, is_url, shown_name, tool_name

Result = tuple[str, Any]  # what the model reads, and the ToolMessage's artifact
Ask = Callable[[str, str, list[str], str | None], Awaitable[Result]]


class NoArguments(BaseModel):
    pass


class TaskArguments(BaseModel):
    task: str = Field(description="The whole request. The agent cannot see this conversation.")
    files: list[str] = Field([], description="Names of the user's attached files to pass on.")


class NamedAgentArguments(TaskArguments):
    tool_call_id: Annotated[str, InjectedToolCallId]


class AnyAgentArguments(TaskArguments):
    agent: str = Field(description="A name that list_agents gave.")


def agent_tools(
    *agents: str | Iterable[str] | Mapping[str, str],
    remember: bool = True,
    ask_user: bool = True,
    timeout: float | None = None,
    retries: int = 4,
    token: str | TokenSource | None = None,
    headers: Mapping[str, str] | None = None,
) -> list[BaseTool]:
    """One tool for each agent, given as a name, a URL, a list, or a mapping to descriptions.

    With no agents, the tools `list_agents` and `ask_agent` let the model choose among those on
    the mesh. The other arguments are those of `ask_agent`. Called while a task runs, it leaves out
    the agents that the task's user has no scope for.
    """

    async def ask(agent: str, task: str, files: list[str], tool_call_id: str | None) -> Result:
        call = new_call(
            agent,
            Content(task, files=_attached(files)),
            remember=remember,
            timeout=timeout,
            retries=retries,
            token=token,
            headers=headers,
        )
        reply = await converse(replace(call, tool_call_id=tool_call_id), ask_user)
        if reply.state not in ("completed", "input-required"):
            raise PeerError(f"{reply.agent} ended as {reply.state}: {reply.text}")
        return _for_a_model(reply), reply.as_dict()

    described: dict[str, str] = {}
    for each in agents:
        names = [each] if isinstance(each, str) else each
        described |= each if isinstance(each, Mapping) else dict.fromkeys(names, "")
    if not agents:
        return _discovery_tools(ask)
    return [_agent_tool(ask, agent, described[agent]) for agent in filter(_is_offered, described)]


def _is_offered(agent: str) -> bool:
    turn = active_turn.get(None)
    if turn is None or is_url(agent) or not current_services.get().checks_scopes:
        return True
    from .by_name import is_denied

    return not is_denied(agent, turn)


def _agent_tool(ask: Ask, agent: str, description: str) -> BaseTool:
    async def call(task: str, tool_call_id: str, files: list[str] | None = None) -> Result:
        return await ask(agent, task, files or [], tool_call_id)

    description = description or f"Give a task to the agent {shown_name(agent)}."
    return _tool(tool_name(agent), description, NamedAgentArguments, call)


def _discovery_tools(ask: Ask) -> list[BaseTool]:
    from .by_name import listed_agents

    async def list_agents() -> Result:
        return dump(await listed_agents()), None

    async def ask_any(agent: str, task: str, files: list[str] | None = None) -> Result:
        # Only what is listed: a model must not be talked into calling a URL.
        listed = await listed_agents(expecting=agent)
        names = [each["name"] for each in listed]
        shown_so = [each["name"] for each in listed if each["display_name"] == agent]
        if agent not in names and len(shown_so) == 1:
            agent = shown_so[0]
        if agent not in names:
            raise PeerError(
                f"There is no agent {agent!r}. There are: {', '.join(names) or 'none'}."
            )
        return await ask(agent, task, files or [], None)

    return [
        _tool("list_agents", "List the other agents and their skills.", NoArguments, list_agents),
        _tool("ask_agent", "Give a task to another agent.", AnyAgentArguments, ask_any),
    ]


def _tool(
    name: str,
    description: str,
    arguments: type[BaseModel],
    work: Callable[..., Coroutine[Any, Any, Result]],
) -> BaseTool:
    async def run(**given: Any) -> Result:
        try:
            return await work(**given)
        except PeerError as error:  # the model reads it, and can try something else
            raise ToolException(str(error)) from error

    return StructuredTool(
        name=name,
        description=description,
        args_schema=arguments,
        func=lambda **given: asyncio.run(run(**given)),
        coroutine=run,
        response_format="content_and_artifact",
        handle_tool_error=True,
    )


def _attached(names: list[str]) -> list[File]:
    task = running_task.get(None)
    files = {file.name: file for file in task.files} if task else {}
    if missing := [name for name in names if name not in files]:
        attached = ", ".join(files) or "none"
        raise PeerError(f"No file {missing[0]!r} came with this message. These did: {attached}.")
    return [files[name] for name in names]


def _for_a_model(reply: Reply) -> str:
    if reply.state == "input-required":
        again = "To go on, give it the whole request again, with the answer in it."
        reply = replace(reply, text=f"The agent asks: {reply.text}\n\n{again}")
    # Our own agents write their data out in the text already.
    data = [dump(value) for value in reply.data if dump(value, indent=2) not in reply.text]
    files = [f"File: {file.name} ({file.mime_type})" for file in reply.files]
    return "\n\n".join(filter(None, (reply.text, *data, *files))) or "The agent gave no answer."
