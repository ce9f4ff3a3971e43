"""Where the agent's files are."""

from pathlib import Path

from pydantic import Field

from .group import Group, Names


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
