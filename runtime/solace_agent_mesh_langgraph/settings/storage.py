"""Where an agent keeps its tasks, conversations and memories, and where SAM keeps files."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AliasChoices, Field, SecretStr, field_validator, model_validator

from .group import Group, lower, variables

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
        """The embedded database's folder. A relative path starts at the agent's folder."""
        return (agent_directory / self.state_dir).absolute()

    @field_validator("database_url")
    @classmethod
    def _is_postgres(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not url.get_secret_value().startswith(("postgresql://", "postgres://")):
            raise ValueError("give a URL such as postgresql://user:password@host:5432/database")
        return url


# The fields that can name the bucket for each type of store, the preferred one first.
_BUCKET_FIELDS = {
    None: ("own_bucket", "sam_bucket", "s3_bucket"),
    "s3": ("own_bucket", "sam_bucket", "s3_bucket"),
    "gcs": ("own_bucket", "sam_bucket", "gcs_bucket", "s3_bucket"),
    "azure": ("own_bucket", "sam_bucket", "azure_container", "s3_bucket"),
    "filesystem": ("own_bucket",),
    "memory": ("own_bucket",),
}


class FileSettings(Group):
    """SAM's artifact store."""

    kind: Annotated[Literal["filesystem", "s3", "gcs", "azure", "memory"], lower] | None = Field(
        None, validation_alias=AliasChoices("OBJECT_STORAGE_TYPE", "ARTIFACT_SERVICE_TYPE")
    )
    directory: Path | None = Field(None, validation_alias="SAM_ARTIFACT_DIR")
    max_bytes: int = Field(50_000_000, gt=0, validation_alias="SAM_MAX_FILE_BYTES")

    own_bucket: str | None = Field(None, validation_alias="SAM_ARTIFACT_BUCKET")
    sam_bucket: str | None = Field(
        None, validation_alias=AliasChoices("ARTIFACT_BUCKET_NAME", "OBJECT_STORAGE_BUCKET_NAME")
    )

    s3_bucket: str | None = Field(None, validation_alias="S3_BUCKET_NAME")
    endpoint: str | None = Field(
        None, validation_alias=AliasChoices("S3_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
    )
    region: str | None = Field(None, validation_alias=AliasChoices("S3_REGION", "AWS_REGION"))

    gcs_bucket: str | None = Field(None, validation_alias="GCS_BUCKET_NAME")
    gcs_credentials: SecretStr | None = Field(None, validation_alias="GCS_CREDENTIALS_JSON")

    azure_container: str | None = Field(
        None, validation_alias=AliasChoices("AZURE_STORAGE_CONTAINER_NAME", "AZURE_CONTAINER_NAME")
    )
    azure_connection_string: SecretStr | None = Field(
        None, validation_alias="AZURE_STORAGE_CONNECTION_STRING"
    )
    azure_account: str | None = Field(None, validation_alias="AZURE_STORAGE_ACCOUNT_NAME")
    azure_key: SecretStr | None = Field(None, validation_alias="AZURE_STORAGE_ACCOUNT_KEY")

    @property
    def cloud(self) -> str:
        """Where `bucket` is."""
        return self.kind if self.kind in ("gcs", "azure") else "s3"

    @property
    def bucket(self) -> str | None:
        """The bucket or container of the selected store. Others may be the graph's own."""
        return getattr(self, field) if (field := self._bucket_field()) else None

    @property
    def bucket_variable(self) -> str:
        """What set `bucket`, for an error message."""
        return " or ".join(
            variables(FileSettings.model_fields[self._bucket_field() or "own_bucket"])
        )

    def _bucket_field(self) -> str | None:
        return next((field for field in _BUCKET_FIELDS[self.kind] if getattr(self, field)), None)

    @model_validator(mode="after")
    def _bucket_is_a_name(self) -> Self:
        if self.bucket and not re.fullmatch(r"[A-Za-z0-9._-]+", self.bucket):
            raise ValueError(
                f"{self.bucket_variable}: give the bucket's name alone, with no s3:// and no path"
            )
        return self
