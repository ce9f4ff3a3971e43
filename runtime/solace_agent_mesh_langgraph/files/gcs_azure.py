"""Google Cloud Storage and Azure Blob Storage, through obstore."""

import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Any

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import AzureStore, GCSStore
from pydantic import SecretStr

from ..errors import SetupError
from ..settings.group import latest
from ..settings.storage import FileSettings
from .blobs import Blob, BlobTooLarge

_OPTIONS: dict[str, Any] = {
    # Plain HTTP is used only for an endpoint that the operator has named so.
    "client_options": {
        "allow_http": True,
        "connect_timeout": "5s",
        "read_timeout": "30s",
        "timeout": "5m",
    },
    "retry_config": {"max_retries": 2, "retry_timeout": timedelta(seconds=60)},
}
# How the names begin of the variables that obstore reads by itself.
_OBSTORE_VARIABLES = ("AZURE_", "GOOGLE_", "SERVICE_ACCOUNT")
# Of these, the ones that say who the process is. They count only when the store has no key.
_GOOGLE_IDENTITY = ("GOOGLE_APPLICATION_CREDENTIALS",)
_AZURE_IDENTITY = (
    "AZURE_AUTHORITY_HOST",
    "AZURE_CLIENT_ID",
    "AZURE_CLIENT_SECRET",
    "AZURE_FEDERATED_TOKEN_FILE",
    "AZURE_TENANT_ID",
)
_hiding = threading.Lock()


class ObstoreClient:
    def __init__(
        self, bucket: str, key: SecretStr | None, log_in: Callable[[str], GCSStore | AzureStore]
    ) -> None:
        """`log_in` is given the key, or "" if there is none, and again when the key is rotated."""
        self._bucket, self._key = bucket, key.get_secret_value() if key else ""
        self._log_in = lru_cache(maxsize=1)(log_in)
        self._log_in(str(self._key))  # so that a bad key stops the start

    @property
    def _store(self) -> GCSStore | AzureStore:
        return self._log_in(latest(self._key, self._log_in))

    def paths(self, prefix: str, page_size: int = 1000) -> Iterator[str]:
        with self._as_os_error():
            for page in self._store.list(prefix, chunk_size=page_size):
                yield from (item["path"] for item in page)

    def get(self, path: str, max_bytes: int) -> Blob | None:
        with self._as_os_error():
            try:
                reply = self._store.get(path)
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error) or "ContainerNotFound" in str(error):
                    raise
                return None
            if reply.meta["size"] > max_bytes:
                raise BlobTooLarge(reply.meta["size"])
            mime_type = reply.attributes.get("Content-Type", "")
            return Blob(bytes(reply.bytes()), mime_type)

    def put(self, path: str, blob: Blob, metadata: dict[str, str], *, overwrite: bool) -> bool:
        with self._as_os_error():
            try:
                self._store.put(
                    path,
                    blob.content,
                    attributes={"Content-Type": blob.mime_type, **metadata},
                    mode="overwrite" if overwrite else "create",
                    use_multipart=False,  # An upload in parts cannot be conditional.
                )
            except AlreadyExistsError:
                return False
        return True

    def delete(self, path: str) -> None:
        with self._as_os_error():
            self._store.delete(path)

    @contextmanager
    def _as_os_error(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            raise OSError(f"bucket {self._bucket}: {_summary(error)}") from error


def open_gcs(bucket: str, settings: FileSettings) -> ObstoreClient:
    """With no key, obstore uses GOOGLE_APPLICATION_CREDENTIALS or the workload's identity."""

    def log_in(key: str) -> GCSStore:
        config: Any = {"service_account_key": key} if key else {}
        try:
            with _only_variables(() if key else _GOOGLE_IDENTITY):
                return GCSStore(bucket, config=config, **_OPTIONS)
        except BaseError:  # Its text can quote the key.
            raise SetupError(
                "The key for Google Cloud Storage cannot be read. Set GCS_CREDENTIALS_JSON to a "
                "service account's key as JSON, or GOOGLE_APPLICATION_CREDENTIALS to its file. "
                "A file for workload identity federation (external_account) is not supported."
            ) from None

    return ObstoreClient(bucket, settings.gcs_credentials, log_in)


def open_azure(container: str, settings: FileSettings) -> ObstoreClient:
    """With no key, obstore uses the service principal in AZURE_* or a managed identity."""

    def log_in(key: str) -> AzureStore:
        config: Any = {"account_name": settings.azure_account, "account_key": key}
        if settings.azure_connection_string:
            config = _read_connection_string(key)
        config = {name: value for name, value in config.items() if value}
        has_key = "account_key" in config or "sas_key" in config
        try:
            with _only_variables(() if has_key else _AZURE_IDENTITY):
                return AzureStore(container, config=config, **_OPTIONS)
        except BaseError:  # Its text can quote the key.
            raise SetupError(
                "The login for Azure is missing or malformed. Set AZURE_STORAGE_CONNECTION_STRING "
                "as the portal shows it, or AZURE_STORAGE_ACCOUNT_NAME and "
                "AZURE_STORAGE_ACCOUNT_KEY."
            ) from None

    return ObstoreClient(container, settings.azure_connection_string or settings.azure_key, log_in)


@contextmanager
def _only_variables(kept: Collection[str]) -> Iterator[None]:
    """Hides the graph's own variables, which obstore would take for its host or its login.

    No option turns that off. `os.environ` stays as it is, so Python's other threads miss nothing.
    """
    with _hiding:
        hidden = [n for n in os.environ if n.startswith(_OBSTORE_VARIABLES) and n not in kept]
        try:
            for name in hidden:
                os.unsetenv(name)
            yield
        finally:
            for name in hidden:
                if (value := os.environ.get(name)) is not None:
                    os.putenv(name, value)


def _read_connection_string(text: str) -> dict[str, Any]:
    pairs = (part.partition("=") for part in text.strip().strip("\"'").split(";"))
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs}
    account, endpoint = fields.get("accountname"), fields.get("blobendpoint")
    if account and not endpoint:
        scheme = fields.get("defaultendpointsprotocol", "https")
        endpoint = f"{scheme}://{account}.blob.{fields.get('endpointsuffix', 'core.windows.net')}"
    return {
        # obstore wants a name, but uses it only to sign with a key, which comes with the name.
        "account_name": account or (endpoint and "unnamed"),
        "endpoint": endpoint and endpoint.rstrip("/"),
        "account_key": fields.get("accountkey"),
        "sas_key": fields.get("sharedaccesssignature"),
        "use_emulator": fields.get("usedevelopmentstorage", "").lower() == "true",
    }


def _summary(error: Exception) -> str:
    """obstore follows its message with a dump of the Rust error, whose URL can hold a signature."""
    return str(error).partition("\n\nDebug source")[0]
