"""Where an agent keeps its tasks, conversations and memories."""

from pathlib import Path

from pydantic import Field, SecretStr, field_validator

from .group import Group

STATE_FOLDER = ".sam-langgraph"


class StorageSettings(Group):
    state_dir: Path = Field(Path(STATE_FOLDER), validation_alias="AGENT_STATE_DIR")
    database_url: SecretStr | None = Field(None, validation_alias="SAM_DATABASE_URL")
    pool_size: int = Field(10, ge=2, validation_alias="SAM_DATABASE_POOL_SIZE")
    lease_seconds: float = Field(10, ge=1, validation_alias="SAM_LEASE_SECONDS")
    retention_days: float = Field(0, ge=0, validation_alias="SAM_RETENTION_DAYS")
    aes_key: SecretStr | None = Field(None, validation_alias="LANGGRAPH_AES_KEY")
    allow_unencrypted: bool = Field(False, validation_alias="SAM_ALLOW_UNENCRYPTED")

    def folder(self, agent_directory: Path) -> Path:
        """The embedded database's folder. A relative one lies in the agent's."""
        return (agent_directory / self.state_dir).absolute()

    @field_validator("database_url")
    @classmethod
    def _is_postgres(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not url.get_secret_value().startswith(("postgresql://", "postgres://")):
            raise ValueError("give a URL such as postgresql://user:password@host:5432/database")
        return url
