"""Settings for proving who is calling on the mesh."""

from typing import Self

from pydantic import Field, model_validator

from .group import Group, Names


class AuthSettings(Group):
    trust: bool = Field(False, validation_alias="TRUST_MANAGER_ENABLED")
    trusted_gateways: Names = Field((), validation_alias="SAM_TRUSTED_GATEWAYS")

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.trusted_gateways and not self.trust:
            raise ValueError("SAM_TRUSTED_GATEWAYS needs TRUST_MANAGER_ENABLED=true.")
        return self
