"""A folder and the three clouds behind one interface, filled the way SAM fills them."""

import json
import os
import uuid

import boto3
import pytest
from azure.storage.blob import ContainerClient, ContentSettings

from solace_agent_mesh_langgraph.files import make_artifacts
from solace_agent_mesh_langgraph.settings.storage import FileSettings
from tests.runtime.files.emulators import ACCOUNT, ACCOUNT_KEY, azurite, moto


class Place:
    def open(self, namespace="demo", **settings):
        return make_artifacts(FileSettings(**self.settings | settings), namespace)


class FolderPlace(Place):
    def __init__(self, base):
        self.base = base
        self.settings = {"directory": base}

    def put(self, key, content=b"content", mime_type="text/plain"):
        path = self.base / key
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        path.with_suffix(".meta").write_text(json.dumps({"mime_type": mime_type}))

    def get(self, key):
        meta = json.loads((self.base / f"{key}.meta").read_text())
        return (self.base / key).read_bytes(), meta["mime_type"]

    def keys(self):
        files = (path for path in self.base.rglob("*") if path.is_file())
        return {str(path.relative_to(self.base)) for path in files if path.suffix != ".meta"}


class S3Place(Place):
    def __init__(self, endpoint):
        self.name = uuid.uuid4().hex
        self.settings = {"own_bucket": self.name} | self.settings_for(endpoint)
        self.s3 = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1")
        self.s3.create_bucket(Bucket=self.name)

    def settings_for(self, endpoint):
        return {"endpoint": endpoint, "region": "us-east-1"}

    def put(self, key, content=b"content", mime_type="text/plain"):
        self.s3.put_object(Bucket=self.name, Key=key, Body=content, ContentType=mime_type)

    def get(self, key):
        reply = self.s3.get_object(Bucket=self.name, Key=key)
        return reply["Body"].read(), reply["ContentType"]

    def metadata(self, key):
        found = self.s3.head_object(Bucket=self.name, Key=key)["Metadata"]
        # The test server turns the underscores of a header's name into hyphens.
        return {name.replace("-", "_"): value for name, value in found.items()}

    def keys(self):
        return {o["Key"] for o in self.s3.list_objects_v2(Bucket=self.name).get("Contents", [])}


class GcsPlace(S3Place):
    def settings_for(self, endpoint):
        key = dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
        key |= {"gcs_base_url": endpoint, "disable_oauth": True}
        return {"kind": "gcs", "gcs_credentials": json.dumps(key)}


class AzurePlace(Place):
    def __init__(self, endpoint):
        self.name = uuid.uuid4().hex
        self.settings = {"azure_container": self.name} | self.settings_for(endpoint)
        login = self.settings["azure_connection_string"]
        self.container = ContainerClient.from_connection_string(login, self.name)
        self.container.create_container()

    def settings_for(self, endpoint):
        login = f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY};BlobEndpoint={endpoint}/{ACCOUNT};"
        return {"kind": "azure", "azure_connection_string": login}

    def put(self, key, content=b"content", mime_type="text/plain"):
        self.container.upload_blob(key, content, content_settings=ContentSettings(mime_type))

    def get(self, key):
        reply = self.container.download_blob(key)
        return reply.readall(), reply.properties.content_settings.content_type

    def metadata(self, key):
        return self.container.get_blob_client(key).get_blob_properties().metadata

    def keys(self):
        return set(self.container.list_blob_names())


@pytest.fixture(scope="session")
def moto_endpoint():
    with moto() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def azurite_endpoint(tmp_path_factory):
    with azurite(tmp_path_factory.mktemp("azurite")) as endpoint:
        yield endpoint


@pytest.fixture(autouse=True)
def only_test_credentials(monkeypatch):
    """A client with no credentials would ask the cloud's metadata service for some."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")


@pytest.fixture
def s3(moto_endpoint):
    return S3Place(moto_endpoint)


@pytest.fixture
def gcs(moto_endpoint):
    return GcsPlace(moto_endpoint)


@pytest.fixture
def azure(azurite_endpoint):
    return AzurePlace(azurite_endpoint)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "store").mkdir()
    return FolderPlace(tmp_path / "store")


CLOUDS = ["s3", "gcs", pytest.param("azure", marks=pytest.mark.tools)]


@pytest.fixture(params=CLOUDS)
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["folder", *CLOUDS])
def place(request):
    return request.getfixturevalue(request.param)
