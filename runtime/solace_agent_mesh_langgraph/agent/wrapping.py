"""Makes a one-node graph of a runnable, a function or an adapter, so that one engine runs all."""

import asyncio
import base64
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack
from typing import Any
from uuid import NAMESPACE_URL, uuid4, uuid5

from langchain_core.messages import AIMessage, AIMessageChunk, AnyMessage, BaseMessage
from langchain_core.runnables import Runnable, RunnableAssign, RunnableConfig, RunnableLambda
from langgraph.constants import START, TAG_NOSTREAM
from langgraph.graph import MessagesState, StateGraph
from langgraph.graph.message import push_message
from langgraph.pregel import Pregel
from pydantic_core import to_json

from ..errors import SetupError
from ..tasks import conversation_key
from .definition import Graph

Answer = Callable[[list[AnyMessage], RunnableConfig], AsyncIterator[object]]
Block = dict[str, Any]

_HISTORY_KEYS = {"history", "chat_history"}


def wrap_function(function: Callable[..., Any]) -> Graph:
    parameters = list(inspect.signature(function).parameters.values())
    config_names = [parameter.name for parameter in parameters[1:] if is_config(parameter)]
    try:
        inspect.signature(function).bind("text", **dict.fromkeys(config_names))
        fits = parameters[0].name not in ("state", "runtime")
    except TypeError:
        fits = False
    if not fits:
        names = ", ".join(parameter.name for parameter in parameters)
        raise SetupError(
            f"The graph is a function of ({names}). An agent function takes (text) or "
            "(text, config), and a factory a config, a parameter annotated ServerRuntime, both "
            "or neither. A node belongs in a StateGraph."
        )

    async def answer(messages: list[AnyMessage], config: RunnableConfig) -> AsyncIterator[object]:
        arguments = dict.fromkeys(config_names, config)
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            result = function(_text(messages), **arguments)
        else:
            result = await asyncio.to_thread(function, _text(messages), **arguments)
        if isinstance(result, AsyncIterator):
            async for piece in result:
                yield piece
        elif isinstance(result, Iterator):
            end = object()
            while (piece := await asyncio.to_thread(next, result, end)) is not end:
                yield piece
        else:
            yield await result if inspect.isawaitable(result) else result

    return _graph(answer)


def is_config(parameter: inspect.Parameter) -> bool:
    return parameter.name == "config" or "RunnableConfig" in str(parameter.annotation)


def is_required(parameter: inspect.Parameter) -> bool:
    collects = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not collects


def wrap_runnable(runnable: Runnable[Any, Any]) -> Graph:
    from langchain_core.output_parsers import BaseCumulativeTransformOutputParser

    make_input = _input_maker(runnable)
    last = getattr(runnable, "last", runnable)
    repeats_itself = isinstance(last, BaseCumulativeTransformOutputParser)

    async def answer(messages: list[AnyMessage], config: RunnableConfig) -> AsyncIterator[object]:
        data: Any = None
        async for chunk in runnable.astream(make_input(messages), config):
            if isinstance(chunk, str | BaseMessage):
                yield chunk
            else:  # LangChain's rule: chunks add up if they can, else the last is the whole
                try:
                    data = chunk if repeats_itself else data + chunk
                except TypeError:
                    data = chunk
        yield data

    return _graph(answer)


def _input_maker(runnable: Runnable[Any, Any]) -> Callable[[list[AnyMessage]], object]:
    from langchain_core.language_models import BaseLanguageModel

    if hasattr(runnable, "get_session_history"):
        raise SetupError(
            "The graph is a RunnableWithMessageHistory. Export the chain inside it instead: the "
            "runtime remembers conversations, and fills its `history` placeholder."
        )
    first: Any = runnable
    steps = list(getattr(runnable, "steps", ()))
    assigned: set[str] = set()
    while len(steps) > 1 and isinstance(steps[0], RunnableAssign):  # as in a retrieval chain
        assigned.update(steps.pop(0).mapper.steps__)
        first = steps[0]
    while inner := getattr(first, "first", None) or getattr(first, "bound", None):
        first = inner
    if isinstance(getattr(first, "runnable", first), BaseLanguageModel):
        return list
    if not hasattr(first, "input_variables"):
        return _text
    variables = {*first.input_variables, *first.optional_variables}
    text_keys = set(first.input_variables) - _HISTORY_KEYS - {"messages"} - assigned
    if len(text_keys) > 1 or not (text_keys or "messages" in variables):
        raise SetupError(
            f"The chain's prompt needs: {', '.join(sorted(text_keys)) or 'nothing'}. Leave it one "
            "variable for the user's text (see prompt.partial), or a placeholder named messages."
        )
    history_keys = variables & {*_HISTORY_KEYS, "messages"}
    return lambda messages: {
        **dict.fromkeys(text_keys, _text(messages)),
        **dict.fromkeys(history_keys, messages[:-1] if text_keys else messages),
    }


def is_adapter(source: object) -> bool:
    """Whether `source` has the `invoke(text, context_id)` of the a2a-adapter package."""
    invoke = getattr(source, "invoke", None)
    return inspect.ismethod(invoke) and "context_id" in inspect.signature(invoke).parameters


def wrap_adapter(adapter: Any, resources: AsyncExitStack) -> Graph:
    streams = getattr(adapter, "supports_streaming", lambda: hasattr(adapter, "stream"))()
    if hasattr(adapter, "close"):
        resources.push_async_callback(adapter.close)

    async def answer(messages: list[AnyMessage], config: RunnableConfig) -> AsyncIterator[object]:
        text, known = _text(messages), config["configurable"]
        # An adapter keeps history by this id alone, and two users can name the same context.
        conversation = conversation_key(known.get("user_id", ""), known.get("thread_id", ""))
        context_id = str(uuid5(NAMESPACE_URL, conversation))
        try:
            if streams:
                async for piece in adapter.stream(text, context_id=context_id):
                    yield _from_part(piece)
            else:
                result = await adapter.invoke(text, context_id=context_id)
                for piece in result if isinstance(result, list) else [result]:
                    yield _from_part(piece)
        except asyncio.CancelledError:
            if hasattr(adapter, "cancel"):
                await adapter.cancel(context_id=context_id)
            raise

    return _graph(answer)


def describe_adapter(adapter: Any) -> dict[str, Any]:
    metadata = adapter.get_metadata() if hasattr(adapter, "get_metadata") else None
    return {key: getattr(metadata, key, None) for key in ("name", "description", "skills")}


def _from_part(part: Any) -> object:
    """The content of an A2A `Part`. Anything else passes through."""
    if not hasattr(part, "HasField"):
        return part
    if part.HasField("data"):
        from google.protobuf.json_format import MessageToDict

        return MessageToDict(part.data)
    if not (part.raw or part.url):
        return part.text
    source = {"base64": base64.b64encode(part.raw).decode()} if part.raw else {"url": part.url}
    details = {
        "mime_type": part.media_type or "application/octet-stream",
        "extras": {"filename": part.filename or "file"},
    }
    return AIMessage([{"type": "file", **source, **details}])


def _graph(answer: Answer) -> Graph:
    async def agent(state: MessagesState, config: RunnableConfig) -> MessagesState:
        message_id = str(uuid4())
        texts: list[str] = []
        files: list[Block] = []
        async for piece in answer(state["messages"], config):
            if isinstance(piece, StateGraph | Pregel):
                raise TypeError(
                    "The agent answered with a graph. Name a factory's parameter config."
                )
            if isinstance(piece, BaseMessage):
                files += [dict(b) for b in piece.content_blocks if b["type"] in ("file", "image")]
                piece = str(piece.text)
            if piece is not None and piece != "":
                texts.append(piece if isinstance(piece, str) else to_json(piece).decode())
                push_message(AIMessageChunk(content=texts[-1], id=message_id), state_key=None)
        text = "".join(texts)
        blocks: list[str | Block] = [{"type": "text", "text": text}] if text else []
        return {"messages": [AIMessage([*blocks, *files] if files else text, id=message_id)]}

    # Only what the wrapped code hands back is the answer, so the models that it calls stay silent.
    node = RunnableLambda(agent).with_config(tags=[TAG_NOSTREAM])
    return StateGraph(MessagesState).add_node("agent", node).add_edge(START, "agent").compile()


def _text(messages: list[AnyMessage]) -> str:
    blocks = messages[-1].content_blocks
    return "\n\n".join(block["text"] for block in blocks if block["type"] == "text")
