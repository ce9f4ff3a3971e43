"""Turns what a graph produced into the content of a reply."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from ..agent.definition import Agent
from ..agent.user_code import awaited
from ..auth.masking import mask_text
from ..engine.current import running_task
from ..jsontext import json_block, jsonable
from ..settings.service import EngineSettings
from ..tasks import Content, Outcome
from . import shape
from .activity import MAX_SHOWN
from .blocks import user_message
from .history import has_messages, text_of, without_thoughts
from .replies import from_messages
from .results import RESULT_NAME, Results

NO_ANSWER = "The agent finished without an answer."
# Of the keys that hold results, these go before the others.
_MAIN_RESULT = re.compile(r"answer|generation|report|final_\w+")
# These say all that there is to say, so the keys that led to them are left out of the text.
_WHOLE_RESULT = re.compile(rf"{_MAIN_RESULT.pattern}|output|response")


async def answer(
    agent: Agent, values: Any, added: list[BaseMessage], results: Results, settings: EngineSettings
) -> Content:
    graph = agent.graph
    if agent.output_mapper:
        return from_value(await awaited(agent.output_mapper(values)))
    if not has_messages(values):
        return _from_results(graph, values, results)
    content = _with_results(from_messages(added, shape.direct_tools(graph)), graph, values, results)
    rest = values if isinstance(values, Mapping) else {}
    data = rest.get("structured_response")
    if data is None and not (content.text or content.files):
        content = replace(content, text=_last_words(added, settings.show_tool_data))
    if data is None and not agent.takes_messages:
        data = {key: value for key, value in rest.items() if key != "messages"} or None
    if data is None:
        return _or_placeholder(content)
    described = from_value(data)
    return Content(content.text or described.text, described.data, content.files)


def question(
    ask: Callable[[str], Outcome], values: Any, added: list[BaseMessage], results: Results
) -> Outcome:
    """A draft that is up for approval goes out with the question, as its preface."""
    draft = from_messages(added)
    outcome = ask(draft.text)
    files = [*draft.files, *results.files(values)]
    return replace(outcome, content=replace(outcome.content, files=files))


def _last_words(added: list[BaseMessage], show_tool_data: bool) -> str:
    """What a turn has to show if no model spoke in it."""
    if added and added[-1].type == "human":  # as a bare string is, or a worker's report
        is_users = added[-1].text == user_message(running_task.get(), "").text
        return "" if is_users else text_of(added[-1])
    for message in reversed(added) if show_tool_data else ():
        if message.type == "tool":
            return mask_text(message.text, MAX_SHOWN)
        for call in getattr(message, "tool_calls", ()):  # a tool that is only a form to fill in
            if any(map(RESULT_NAME.fullmatch, call["args"])):
                return from_value(call["args"]).text
    return ""


def from_value(value: Any) -> Content:
    """Data also goes out as text, since people and calling models read nothing else."""
    if isinstance(value, AIMessage):
        return _or_placeholder(from_messages([value]))
    if value is None or isinstance(value, str):
        return Content(NO_ANSWER if value in (None, "") else str(value))
    data = jsonable(value)
    match data:
        case {"role": "assistant" | "ai", "content": str(said)} if said.strip():
            return Content(without_thoughts(said), [data])
    text = _as_text(data, is_declared=True) if isinstance(data, dict) else ""
    return Content(text or json_block(data), [data])


def _from_results(graph: Any, values: Any, results: Results) -> Content:
    if not results.keys or not isinstance(values, Mapping):
        return from_value(values)
    text = _as_text(results.values(values), shape.has_output_schema(graph), results.last_keys)
    data = jsonable(values)
    return Content(text or json_block(data), [data])


def _with_results(content: Content, graph: Any, values: Any, results: Results) -> Content:
    """Adds what the task has left beside the messages."""
    fresh, text = results.values(values), content.text
    is_declared = bool(fresh) and shape.has_output_schema(graph)
    for key, value in fresh.items():
        result = _text_of(value)
        # With no schema, a key may be a step on the way to the message, unless it is the larger.
        is_main = bool(_MAIN_RESULT.fullmatch(key)) and len(result) > len(content.text)
        if result.strip() not in text and (is_declared or is_main or not content.text):
            is_plain = RESULT_NAME.fullmatch(key) or "\n" in result or not (text or len(fresh) > 1)
            text += ("\n\n" if text else "") + (result if is_plain else f"**{key}:** {result}")
    data = [jsonable(fresh)] if fresh and (is_declared or not content.text) else []
    text = text or (json_block(data[0]) if data else "")
    return Content(text, data, [*content.files, *results.files(values)])


def _as_text(values: Mapping[str, Any], is_declared: bool, last_keys: Sequence[str] = ()) -> str:
    """The one text among the values, and then the others as JSON. Empty if none stands out."""
    texts = {key: text for key, value in values.items() if (text := _text_of(value)).strip()}
    choices = (
        [key for key in texts if len(values) == 1],
        [key for key in texts if key.startswith("final_")],
        [key for key in texts if _MAIN_RESULT.fullmatch(key)],
        [key for key in texts if RESULT_NAME.fullmatch(key)],
        [key for key in texts if [key] == last_keys and not is_declared],
        [key for key in texts if "\n" in texts[key]],
    )
    if (main := next((keys[0] for keys in choices if len(keys) == 1), None)) is None:
        return ""
    rest = {key: value for key, value in values.items() if key != main}
    if not rest or (not is_declared and _WHOLE_RESULT.fullmatch(main)):
        return texts[main]
    return f"{texts[main]}\n\n{json_block(jsonable(rest))}"


def _text_of(value: Any) -> str:
    if isinstance(value, list) and has_messages(value):  # a chat under a name of its own
        value = value[-1]
    text = value.text if isinstance(value, AIMessage) else value
    return without_thoughts(str(text)) if isinstance(text, str) else ""


def _or_placeholder(content: Content) -> Content:
    names = ", ".join(file.name for file in content.files)
    return replace(content, text=content.text or names or NO_ANSWER)
