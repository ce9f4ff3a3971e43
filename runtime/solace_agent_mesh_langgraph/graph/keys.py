"""Chooses from a graph's shape the key that takes the user's text, and those of the answer."""

import re
from collections.abc import Collection
from typing import Any

from ..agent import inspection
from ..agent.definition import Agent, Graph
from . import shape
from .guards import routers

_INPUT = re.compile(
    r"(\w+_)?(input|query|question|request|task|topic)"
    r"|(user_|input_|raw_)?(goal|instruction|message|objective|prompt|text)"
)
# Names of an answer, the best first. Only a state's best counts: the others are steps towards it.
_ANSWERS = (
    r"final_(answer|reply|response|report|output|result)",
    r"answer|reply|response|report|generation",
    r"final_\w+|(?!(user|human|api|raw|tool|http)_)\w+_(answer|reply|response|report)",
    r"output|result|summary",
)
_NOTE = re.compile(r"(\w+_)?(feedback|critique|prompt|context|history|note|status|error)s?")


def input_key(agent: Agent) -> str | None:
    """None if plain text goes only to `messages`, or is not taken."""
    return agent.input_key or _input_key(agent.graph)


@shape.per_graph
def _input_key(graph: Graph) -> str | None:
    model = shape.input_model(graph)
    fields = model.model_fields if model else {}
    needed = [name for name, field in fields.items() if field.is_required()]
    first = list(fields)[:1]
    if "messages" in fields:  # a later `query` in such a state is a model's, and maybe SQL
        choices = [*filter(_INPUT.fullmatch, fields if shape.has_input_schema(graph) else first)]
    elif needed:
        choices = needed if len(needed) == 1 else []
    else:
        choices = [*filter(_INPUT.fullmatch, fields), *first]
    return next((name for name in choices if shape.takes_text(fields[name].annotation)), None)


def result_keys(agent: Agent) -> list[str]:
    """The keys that may go out to the caller."""
    graph = agent.graph
    if agent.output_key or shape.is_functional(graph) or isinstance(graph.output_channels, str):
        return [agent.output_key] if agent.output_key else []
    if chosen := answer_keys(agent):
        return chosen
    is_whole = shape.has_output_schema(graph) or "messages" not in graph.output_channels
    return [*_output_fields(graph)] if is_whole else []


def answer_keys(agent: Agent) -> list[str]:
    """The answer is the first of these that the task writes. Empty if no one key is the answer."""
    graph = agent.graph
    if agent.output_key or shape.is_functional(graph) or shape.has_output_schema(graph):
        return [agent.output_key] if agent.output_key else []
    given = input_key(agent)
    fields = {key: hint for key, hint in _output_fields(graph).items() if key != given}
    texts = [key for key, hint in fields.items() if shape.holds_text(graph, key, hint)]
    if found := named([key for key, hint in fields.items() if hint is not bool], texts):
        return found
    if agent.takes_messages or not (given or agent.input_mapper):
        return []
    return [key for key in reversed(texts) if key not in _inner_keys(graph)]


def named(keys: Collection[str], texts: Collection[str]) -> list[str]:
    """The keys that are named as an answer, the last first. A loose name counts only for text."""
    for names in _ANSWERS:
        if found := [k for k in (texts if "+" in names else keys) if re.fullmatch(names, k)][::-1]:
            drafts = (key.removeprefix("final_") for key in found)  # which may need no more work
            return found + [key for key in drafts if key in texts and key not in found]
    return []


@shape.per_graph
def _output_fields(graph: Graph) -> dict[str, Any]:
    builder = shape.builder_of(graph)
    hints = inspection.fields_of(builder.output_schema) if builder else {}
    shown = {*graph.output_channels} - {"messages", "structured_response"}
    return {key: hint for key, hint in hints.items() if key in shown}


@shape.per_graph
def _inner_keys(graph: Graph) -> set[str]:
    """The keys that are no answer: the labels that edges route on, and notes for a model."""
    builder = shape.builder_of(graph)
    assert builder
    edges = [router for name in builder.branches for router in routers(builder, name)]
    return {
        key
        for key in _output_fields(graph)
        if not shape.is_chat(graph, key)
        and (_NOTE.fullmatch(key) or any(edge.switches_on(key) for edge in edges))
    }
