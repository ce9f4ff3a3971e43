"""The artifact store as an S3 bucket: one object `<key>/<version>` for each version."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.utils import is_valid_endpoint_url, is_valid_ipv6_endpoint_url

from ..errors import SetupError
from .blobs import Blob, BlobKey, BlobTooLarge, Layout, last_level
from .names import is_version, sam2_level

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


class BucketStorage:
    def __init__(self, name: str, endpoint: str | None, region: str | None) -> None:
        if endpoint and not (
            is_valid_endpoint_url(endpoint) or is_valid_ipv6_endpoint_url(endpoint)
        ):
            raise SetupError(
                "S3_ENDPOINT_URL: give a URL such as http://minio:9000, with no _ in its host."
            )
        self._name, self._endpoint, self._region = name, endpoint, region

    def layouts(self, namespace: str) -> list[Layout]:
        sam1, sam2 = tuple(namespace.strip("/").split("/")), (sam2_level(last_level(namespace)),)
        return [Layout(sam1)] if sam1 == sam2 else [Layout(sam1), Layout(sam2, sam2=True)]

    def exists(self, key: BlobKey) -> bool:
        with self._s3() as s3:
            page = s3.list_objects_v2(Bucket=self._name, Prefix=_join(key, ""), MaxKeys=1)
        return "Contents" in page

    def versions(self, key: BlobKey) -> list[int]:
        prefix = _join(key, "")
        with self._s3() as s3:
            pages = s3.get_paginator("list_objects_v2").paginate(
                Bucket=self._name, Prefix=prefix, Delimiter="/"
            )
            names = [item["Key"][len(prefix) :] for p in pages for item in p.get("Contents", [])]
        return [int(name) for name in names if is_version(name)]

    def get(self, key: BlobKey, version: int, max_bytes: int) -> Blob | None:
        with self._s3() as s3:
            try:
                reply = s3.get_object(Bucket=self._name, Key=_join(key, version))
            except s3.exceptions.NoSuchKey:
                return None
            with closing(reply["Body"]) as body:
                if reply["ContentLength"] > max_bytes:
                    raise BlobTooLarge
                return Blob(body.read(), reply.get("ContentType", ""))

    def create(self, key: BlobKey, version: int, blob: Blob) -> bool:
        with self._s3() as s3:
            try:
                s3.put_object(**self._object(key, version, blob), IfNoneMatch="*")
            except ClientError as error:
                # 409: another writer is at work on the same key.
                if error.response["ResponseMetadata"]["HTTPStatusCode"] in (409, 412):
                    return False
                raise
        return True

    def replace(self, key: BlobKey, version: int, blob: Blob) -> None:
        with self._s3() as s3:
            s3.put_object(**self._object(key, version, blob))

    def _object(self, key: BlobKey, version: int, blob: Blob) -> dict[str, Any]:
        user, context, name = (
            level.encode("ascii", "backslashreplace").decode() for level in key[-3:]
        )
        return {
            "Bucket": self._name,
            "Key": _join(key, version),
            "Body": blob.content,
            "ContentType": blob.mime_type,
            "Metadata": {
                "original_filename": name,
                "user_id": user,
                "session_id": context,
                "version": str(version),
            },
        }

    @contextmanager
    def _s3(self) -> Iterator["S3Client"]:
        try:
            yield self._client
        except (BotoCoreError, ClientError) as error:
            raise OSError(f"bucket {self._name}: {error}") from error

    @cached_property
    def _client(self) -> "S3Client":
        """Made on first use, because looking for credentials can use the network."""
        config = Config(
            connect_timeout=5,
            read_timeout=30,
            retries={"mode": "standard", "total_max_attempts": 3},
            max_pool_connections=32,
        )
        return boto3.Session().client(
            "s3", endpoint_url=self._endpoint, region_name=self._region, config=config
        )


def _join(key: BlobKey, last: int | str) -> str:
    return "/".join([*key, str(last)])
