"""Where the agent's files are, and which values its graph gets as context."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import Field, SecretStr, field_validator

from .group import Group, Names, latest

_RESERVED = re.compile(r"(user|thread|run|task|graph|assistant)_id|(checkpoint_|langgraph_|__).*")


class AgentSettings(Group):
    """Paths are relative to `directory`. Code is named as `file.py:name` or `module:name`."""

    directory: Path = Field(Path(), validation_alias="AGENT_DIR")
    # Unset: the graph in langgraph.json, else agent.py:graph.
    graph: str | None = Field(None, validation_alias="AGENT_GRAPH")
    # Unset: agent_card.json, which may be absent.
    card: Path | None = Field(None, validation_alias="AGENT_CARD")
    input_key: str | None = Field(None, validation_alias="AGENT_INPUT_KEY")
    output_key: str | None = Field(None, validation_alias="AGENT_OUTPUT_KEY")
    keep_state: bool = Field(False, validation_alias="AGENT_KEEP_STATE")
    input_mapper: str | None = Field(None, validation_alias="AGENT_INPUT_MAPPER")
    output_mapper: str | None = Field(None, validation_alias="AGENT_OUTPUT_MAPPER")
    skipped_handlers: Names = Field((), validation_alias="AGENT_AUTH_SKIP")


class ContextSettings(Group):
    """The values of the graph's `context` and `configurable`."""

    text: SecretStr | None = Field(None, validation_alias="AGENT_CONTEXT")
    request_keys: Names = Field((), validation_alias="AGENT_CONTEXT_REQUEST_KEYS")

    @property
    def values(self) -> dict[str, Any]:
        """Parsed at each call, so that a run may change its copy, and a rotated file counts."""
        return _parse(latest(self.text.get_secret_value(), _parse)) if self.text else {}

    @field_validator("text")
    @classmethod
    def _is_an_object(cls, text: SecretStr | None) -> SecretStr | None:
        if text:
            _parse(text.get_secret_value())
        return text

    @field_validator("request_keys")
    @classmethod
    def _are_named_and_free(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        if "*" in keys:
            raise ValueError("name each key, such as model,tone")
        _refuse_reserved(keys)
        return keys


def _parse(text: str) -> dict[str, Any]:
    wanted = 'give a JSON object, such as {"model": "small"}'
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{wanted} ({error})") from None
    if not isinstance(values, dict):
        raise ValueError(wanted)
    _refuse_reserved(values)
    return values


def _refuse_reserved(keys: Iterable[str]) -> None:
    if reserved := [key for key in keys if _RESERVED.fullmatch(key)]:
        raise ValueError(f"leave out {', '.join(reserved)}, which the runtime or LangGraph sets")
