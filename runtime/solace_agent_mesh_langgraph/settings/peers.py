"""Settings for calling other agents."""

from fnmatch import fnmatchcase
from typing import Any

from pydantic import Field, field_validator

from .group import Group


class PeerSettings(Group):
    allow_list: tuple[str, ...] = Field(("*",), validation_alias="SAM_PEER_ALLOW_LIST")
    timeout: float = Field(600, gt=0, validation_alias="SAM_PEER_TIMEOUT_SECONDS")
    max_calls: int = Field(100, ge=0, validation_alias="SAM_MAX_PEER_CALLS")

    def allows(self, agent: str) -> bool:
        return any(fnmatchcase(agent, pattern) for pattern in self.allow_list)

    @field_validator("allow_list", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if set(value) & set("[]\"'"):
            raise ValueError("give names with commas between them, such as Weather,Billing*")
        # A space parts two names, and can also be inside a display name.
        entries = [entry.strip() for entry in value.split(",") if " " in entry.strip()]
        return value.replace(",", " ").split() + entries
