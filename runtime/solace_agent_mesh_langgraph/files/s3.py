"""S3, through boto3.

obstore, which serves the other clouds, reads no AWS profile and does not find a bucket's region.
"""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.utils import is_valid_endpoint_url, is_valid_ipv6_endpoint_url

from ..errors import SetupError
from .blobs import Blob, BlobTooLarge

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


class Boto3Client:
    def __init__(self, name: str, endpoint: str | None, region: str | None) -> None:
        if endpoint and not (
            is_valid_endpoint_url(endpoint) or is_valid_ipv6_endpoint_url(endpoint)
        ):
            raise SetupError(
                "S3_ENDPOINT_URL: give a URL such as http://minio:9000, with no _ in its host."
            )
        if not endpoint and os.environ.get("AWS_ENDPOINT_URL"):
            raise SetupError(
                "AWS_ENDPOINT_URL is set, and may be meant for the graph and not for users' files. "
                "Set S3_ENDPOINT_URL to the bucket's server, such as "
                "https://s3.eu-west-1.amazonaws.com."
            )
        self._name, self._endpoint, self._region = name, endpoint, region

    def paths(self, prefix: str, page_size: int = 1000) -> Iterator[str]:
        with self._s3() as s3:
            paginator = s3.get_paginator("list_objects_v2")
            for page in paginator.paginate(
                Bucket=self._name, Prefix=prefix, PaginationConfig={"PageSize": page_size}
            ):
                yield from (item["Key"] for item in page.get("Contents", []))

    def get(self, path: str, max_bytes: int) -> Blob | None:
        with self._s3() as s3:
            try:
                reply = s3.get_object(Bucket=self._name, Key=path)
            except s3.exceptions.NoSuchKey:
                return None
            with closing(reply["Body"]) as body:
                if reply["ContentLength"] > max_bytes:
                    raise BlobTooLarge(reply["ContentLength"])
                return Blob(body.read(), reply.get("ContentType", ""))

    def put(self, path: str, blob: Blob, metadata: dict[str, str], *, overwrite: bool) -> bool:
        condition: dict[str, Any] = {} if overwrite else {"IfNoneMatch": "*"}
        with self._s3() as s3:
            try:
                s3.put_object(
                    Bucket=self._name,
                    Key=path,
                    Body=blob.content,
                    ContentType=blob.mime_type,
                    Metadata=metadata,
                    **condition,
                )
            except ClientError as error:
                # 409: another writer is at work on the same key.
                if condition and error.response["ResponseMetadata"]["HTTPStatusCode"] in (409, 412):
                    return False
                raise
        return True

    def delete(self, path: str) -> None:
        with self._s3() as s3:
            s3.delete_object(Bucket=self._name, Key=path)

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
            # An AWS profile's endpoint may be the graph's own. The stubs lack this option.
            ignore_configured_endpoint_urls=True,  # type: ignore[call-arg]
        )
        return boto3.Session().client(
            "s3", endpoint_url=self._endpoint, region_name=self._region, config=config
        )
