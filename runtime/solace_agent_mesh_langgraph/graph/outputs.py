"""Turns what a graph produced into the content of a reply."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from ..agent.definition import Agent
from ..agent.importing import awaited
from ..auth.masking import mask_text
from ..engine.current import running_task
from ..engine.turn import active_turn
from ..jsontext import json_block, jsonable
from ..settings.serving import EngineSettings
from ..tasks import Content, Outcome
from . import keys, shape
from .activity import MAX_SHOWN
from .blocks import user_message
from .guards import leaves_notes
from .history import has_messages
from .models.wording import text_of, without_thoughts
from .replies import from_messages
from .results import Results

log = logging.getLogger(__name__)

NO_ANSWER = "The agent finished without an answer."
BESIDE_A_REPLY = re.compile(r"answer|generation|report|final_\w+")


async def answer(
    agent: Agent, values: Any, added: list[BaseMessage], results: Results, settings: EngineSettings
) -> Content:
    if agent.output_mapper:
        return from_value(await awaited(agent.output_mapper(values)))
    if not (has_messages(values) or (results.keys and isinstance(values, Mapping | None))):
        return from_value(values)
    state = values if isinstance(values, Mapping) else {}
    reply = from_messages(added, shape.direct_tools(agent.graph))
    text, data = _with_results(agent, "" if agent.output_key else reply.text, results.values(state))
    files = [*reply.files, *results.files(state)]
    if (structured := state.get("structured_response")) is not None and not agent.output_key:
        described = from_value(structured)
        return Content(text or described.text, described.data, files)
    if not (text or files or agent.output_key):
        text = _last_words(agent, added, settings.show_tool_data)
    if not (text or agent.takes_messages):
        log.warning("The graph wrote no answer to %s. See AGENT_OUTPUT_KEY.", results.keys)
    if not agent.takes_messages and _gets_whole_output(agent):
        output = {key: value for key, value in state.items() if key != "messages"}
        data = [jsonable(output)] if output else []
    return _or_placeholder(Content(text, data, files))


def question(
    ask: Callable[[str], Outcome], values: Any, added: list[BaseMessage], results: Results
) -> Outcome:
    """A draft that is up for approval goes out with the question, as its preface."""
    draft = from_messages(added)
    outcome = ask(draft.text)
    files = [*draft.files, *results.files(values)]
    return replace(outcome, content=replace(outcome.content, files=files))


def _gets_whole_output(agent: Agent) -> bool:
    """A workflow picks fields by the card's schema. Others get only what is declared as output."""
    is_declared = shape.is_functional(agent.graph) or shape.has_output_schema(agent.graph)
    return is_declared or "node" in active_turn.get().request.route


def _with_results(agent: Agent, said: str, fresh: dict[str, Any]) -> tuple[str, list[Any]]:
    """The text and the data that the task's results make of the model's reply, if there is one."""
    texts = {key: text for key, value in fresh.items() if (text := _text_of(value)).strip()}
    if keys.answer_keys(agent):
        others = (k for k, v in fresh.items() if not (isinstance(v, str) or has_messages(v)))
        if (key := next(iter(texts or others), None)) is None:
            return said, []
        if not said:
            return texts.get(key) or from_value(fresh[key]).text, [jsonable({key: fresh[key]})]
        # The key may be only a step on the way to the reply, unless it is the longer of the two.
        follows = BESIDE_A_REPLY.fullmatch(key) and len(texts.get(key, "")) > len(said)
        return f"{said}\n\n{texts[key]}" if follows else said, []
    if not fresh:
        return said, []
    if not said:
        return _as_text(fresh), [jsonable(fresh)]
    for key, text in texts.items():
        if text.strip() not in said:
            is_plain = keys.named([key], [key]) or "\n" in text
            said += f"\n\n{text}" if is_plain else f"\n\n**{key}:** {text}"
    return said, [jsonable(fresh)]


def _last_words(agent: Agent, added: list[BaseMessage], show_tool_data: bool) -> str:
    """For a turn in which no model spoke. A message with no name may be a note for the model."""
    if added and (last := added[-1]).type == "human":  # as a bare string is, or a worker's report
        is_users = last.text == user_message(running_task.get(), "").text
        return "" if is_users or (not last.name and leaves_notes(agent.graph)) else text_of(last)
    for message in reversed(added) if show_tool_data else ():
        if isinstance(message, ToolMessage):
            is_result = message.name and message.status == "success"
            return mask_text(message.text, MAX_SHOWN) if is_result else ""
        for call in getattr(message, "tool_calls", ()):  # a tool that is only a form to fill in
            if keys.named(call["args"], call["args"]):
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
    return Content(_as_text(data) if isinstance(data, dict) else json_block(data), [data])


def _as_text(values: Mapping[str, Any]) -> str:
    """JSON, after the one text that stands out, if there is such a text."""
    texts = {key: text for key, value in values.items() if (text := _text_of(value)).strip()}
    main = keys.named(texts, texts)[:1] or [
        k for k in texts if len(values) == 1 or "\n" in texts[k]
    ]
    if len(main) != 1:
        return json_block(jsonable(values))
    rest = {key: value for key, value in values.items() if key != main[0]}
    return texts[main[0]] + (f"\n\n{json_block(jsonable(rest))}" if rest else "")


def _text_of(value: Any) -> str:
    if isinstance(value, list) and has_messages(value):  # a chat under a name of its own
        value = value[-1]
    text = value.text if isinstance(value, AIMessage) else value
    return without_thoughts(str(text)) if isinstance(text, str) else ""


def _or_placeholder(content: Content) -> Content:
    names = ", ".join(file.name for file in content.files)
    return replace(content, text=content.text or names or NO_ANSWER)
