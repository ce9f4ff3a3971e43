"""Settings of SAM's artifact store."""

import re
from pathlib import Path

from pydantic import AliasChoices, Field, field_validator

from .group import Group


class FileSettings(Group):
    directory: Path | None = Field(None, validation_alias="SAM_ARTIFACT_DIR")
    bucket: str | None = Field(
        None,
        validation_alias=AliasChoices(
            "SAM_ARTIFACT_BUCKET", "ARTIFACT_BUCKET_NAME", "S3_BUCKET_NAME"
        ),
    )
    endpoint: str | None = Field(None, validation_alias="S3_ENDPOINT_URL")
    region: str | None = Field(None, validation_alias="S3_REGION")
    max_bytes: int = Field(50_000_000, gt=0, validation_alias="SAM_MAX_FILE_BYTES")

    @field_validator("bucket")
    @classmethod
    def _is_a_name(cls, bucket: str | None) -> str | None:
        if bucket and not re.fullmatch(r"[A-Za-z0-9._-]+", bucket):
            raise ValueError("give the bucket's name alone, with no s3:// and no path")
        return bucket
