"""Fits values to a graph's `context_schema`."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Any
from uuid import UUID, uuid5

from pydantic import BaseModel, ConfigDict, ValidationError, create_model
from typing_extensions import is_typeddict

from ..errors import SetupError, TaskError
from ..settings.agent import ContextSettings
from .inspection import checkable, fields_of

# LangGraph's Agent Server derives the id of a graph's default assistant from this one.
_ASSISTANTS = UUID("6ba7b821-9dad-11d1-80b4-00c04fd430c8")
_CALLER_KEYS = ("user_id", "thread_id")


@lru_cache
def server_ids(graph_id: str) -> dict[str, str]:
    return {"graph_id": graph_id, "assistant_id": str(uuid5(_ASSISTANTS, graph_id))}


def make_context(schema: Any, values: Mapping[str, Any], caller: Mapping[str, str]) -> Any:
    """Raises `TaskError` if the values do not fit. An unfit schema with no values gives None."""
    if (model := _model(schema)) is None:
        return dict(values) if values or schema else None
    given = _named_by(model, values)
    try:
        checked = model.model_validate(given | _named_by(model, caller), by_name=True)
    except ValidationError as error:
        if not given:  # many graphs declare a context, and do without it
            return None
        raise TaskError(f"Invalid context. {_explain(error.errors())}") from None
    fields = {name: getattr(checked, name) for name in checked.model_fields_set}
    return checked if model is schema else schema(**fields)


def check_context(schema: Any, settings: ContextSettings) -> str | None:
    """Raises `SetupError` if AGENT_CONTEXT does not fit. Returns a warning of unfilled fields."""
    if (model := _model(schema)) is None:
        return None
    given, later = _named_by(model, settings.values), {*_CALLER_KEYS, *settings.request_keys}
    try:
        model.model_validate(given, by_name=True)
    except ValidationError as error:
        # A rule about the whole, which has no `loc`, may need a request's values.
        details = [d for d in error.errors() if d["loc"] and d["loc"][0] in given]
        if details:
            raise SetupError(f"AGENT_CONTEXT does not fit the graph. {_explain(details)}") from None
    if not (missing := _missing(schema, model, later | given.keys())):
        return None
    notice = f"The graph's context has no value for: {', '.join(missing)}. Set AGENT_CONTEXT."
    if given and not is_typeddict(schema):  # no context could be made, so `given` would be lost
        raise SetupError(notice)
    return notice


def _missing(schema: Any, model: type[BaseModel], filled: Collection[str]) -> list[str]:
    required = getattr(schema, "__required_keys__", ())
    return [
        name
        for name, field in model.model_fields.items()
        if (field.is_required() or name in required) and not {name, field.alias} & {*filled}
    ]


@lru_cache(maxsize=64)  # bounded, since a factory may define its schema anew for each run
def _model(schema: Any) -> type[BaseModel] | None:
    if inspect.isclass(schema) and issubclass(schema, BaseModel):
        return schema
    hints = fields_of(schema)
    if is_dataclass(schema):
        parameters = inspect.signature(schema).parameters.values()  # type: ignore[arg-type]
        defaults = {each.name: ... if each.default is each.empty else None for each in parameters}
    elif is_typeddict(schema):  # LangGraph passes it on, whatever keys it lacks
        defaults = dict.fromkeys(hints)
    else:
        return None
    fields: dict[str, Any] = {
        name: (Any if name in _CALLER_KEYS else checkable(hints.get(name, Any)), default)
        for name, default in defaults.items()
        if not name.startswith("_")
    }
    return create_model("Context", __config__=ConfigDict(protected_namespaces=()), **fields)


def _named_by(model: type[BaseModel], values: Mapping[str, Any]) -> dict[str, Any]:
    names = {*model.model_fields, *(field.alias for field in model.model_fields.values())}
    return {key: value for key, value in values.items() if key in names}


def _explain(details: list[Any]) -> str:
    """Names no value, since it may be a secret."""
    return " ".join(f"{'.'.join(map(str, d['loc'])) or 'Value'}: {d['msg']}." for d in details[:10])
