"""`agent_tools()`: other agents as tools for a model."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any
from weakref import WeakKeyDictionary

from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, ToolException
from pydantic import BaseModel, Field, create_model

from ..auth.oauth import TokenSource
from ..engine.answers import ASK_THE_USER
from ..engine.turn import ActiveTurn, active_turn
from ..graph.for_nodes import running_files
from ..graph.interrupts.consent import begins_with_yes, consent
from ..jsontext import dump
from ..tasks import Content, File
from .ask import converse, new_call
from .call import PeerError, Reply, is_url, shown_name, tool_name
from .calling_agent import this_agent

Result = tuple[str, Any]  # what the model reads, and the ToolMessage's artifact
Ask = Callable[..., Awaitable[Result]]

# The agents that have asked a turn's model a question, which its user has not seen yet.
_asking: WeakKeyDictionary[ActiveTurn, set[str]] = WeakKeyDictionary()


class NoArguments(BaseModel):
    pass


class TaskArguments(BaseModel):
    task: str = Field(description="The whole request. The agent cannot see this conversation.")
    files: list[str] = Field([], description="Names of this conversation's files to pass on.")


class AnswerArguments(BaseModel):
    is_answer: bool = Field(False, description="Whether `task` answers the agent's last question.")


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

    model_answers = remember and not ask_user

    async def ask(
        agent: str,
        task: str,
        files: Sequence[str] = (),
        tool_call_id: str | None = None,
        is_answer: bool = False,
    ) -> Result:
        turn = active_turn.get(None)
        asking = _asking.setdefault(turn, set()) if turn else set()
        if agent in asking and begins_with_yes(task):
            return ASK_THE_USER, None
        call = new_call(
            agent,
            Content(task, files=await _attached(files)),
            remember=remember,
            timeout=timeout,
            retries=retries,
            token=token,
            headers=headers,
        )
        by_model = model_answers and (is_answer or consent(task) is not None)
        call = replace(call, tool_call_id=tool_call_id, by_model=by_model)
        reply = await converse(call, ask_user)
        if reply.state == "input-required":
            asking.add(agent)
        if reply.state not in ("completed", "input-required"):
            raise PeerError(f"{reply.agent} ended as {reply.state}: {reply.text}")
        return _for_a_model(reply, model_answers), reply.as_dict()

    described: dict[str, str] = {}
    for each in agents:
        names = [each] if isinstance(each, str) else each
        described |= each if isinstance(each, Mapping) else dict.fromkeys(names, "")
    if not agents:
        return _discovery_tools(ask, _arguments(AnyAgentArguments, model_answers))
    arguments, offered = (
        _arguments(NamedAgentArguments, model_answers),
        filter(_is_offered, described),
    )
    return [_agent_tool(ask, agent, described[agent], arguments) for agent in offered]


def _arguments(plain: type[BaseModel], model_answers: bool) -> type[BaseModel]:
    return (
        create_model(plain.__name__, __base__=(plain, AnswerArguments)) if model_answers else plain
    )


def _is_offered(agent: str) -> bool:
    turn = active_turn.get(None)
    if turn is None or is_url(agent) or not this_agent.get().checks_scopes:
        return True
    from .by_name import is_denied

    return not is_denied(agent, turn)


def _agent_tool(ask: Ask, agent: str, description: str, arguments: type[BaseModel]) -> BaseTool:
    description = description or f"Give a task to the agent {shown_name(agent)}."
    return _tool(tool_name(agent), description, arguments, partial(ask, agent))


def _discovery_tools(ask: Ask, arguments: type[BaseModel]) -> list[BaseTool]:
    from .by_name import listed_agents

    async def list_agents() -> Result:
        return dump(await listed_agents()), None

    async def ask_any(agent: str, **given: Any) -> Result:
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
        return await ask(agent, **given)

    return [
        _tool("list_agents", "List the other agents and their skills.", NoArguments, list_agents),
        _tool("ask_agent", "Give a task to another agent.", arguments, ask_any),
    ]


def _tool(
    name: str,
    description: str,
    arguments: type[BaseModel],
    work: Ask,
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


async def _attached(names: Sequence[str]) -> list[File]:
    """Of several files with one name, the newest."""
    chat = running_files.get(None)
    files = {file.name: file for file in await chat.all()} if chat and names else {}
    if missing := [name for name in names if name not in files]:
        known = ", ".join(files) or "none"
        raise PeerError(f"This conversation has no file {missing[0]!r}. It has: {known}.")
    return [await files[name].opened() for name in names]


def _for_a_model(reply: Reply, may_answer: bool) -> str:
    if reply.state == "input-required":
        again = (
            "To go on, send it the answer, with is_answer set. Only the user can give an approval."
            if may_answer
            else "To go on, give it the whole request again, with the answer in it."
        )
        reply = replace(reply, text=f"The agent asks: {reply.text}\n\n{again}")
    # Our own agents write their data out in the text already.
    data = [dump(value) for value in reply.data if dump(value, indent=2) not in reply.text]
    files = [f"File: {file.name} ({file.mime_type})" for file in reply.files]
    return "\n\n".join(filter(None, (reply.text, *data, *files))) or "The agent gave no answer."
