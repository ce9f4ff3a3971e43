"""A folder and a bucket behind one interface, filled the way SAM fills them."""

import json
import os
import uuid

import boto3
import pytest
from moto.server import ThreadedMotoServer

from solace_agent_mesh_langgraph.files import make_artifacts
from solace_agent_mesh_langgraph.settings.files import FileSettings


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


class BucketPlace(Place):
    def __init__(self, endpoint):
        self.name = uuid.uuid4().hex
        self.settings = {"bucket": self.name, "endpoint": endpoint, "region": "us-east-1"}
        self.s3 = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1")
        self.s3.create_bucket(Bucket=self.name)

    def put(self, key, content=b"content", mime_type="text/plain"):
        self.s3.put_object(Bucket=self.name, Key=key, Body=content, ContentType=mime_type)

    def get(self, key):
        reply = self.s3.get_object(Bucket=self.name, Key=key)
        return reply["Body"].read(), reply["ContentType"]

    def keys(self):
        return {o["Key"] for o in self.s3.list_objects_v2(Bucket=self.name).get("Contents", [])}


@pytest.fixture(scope="session")
def s3_endpoint():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return BucketPlace(s3_endpoint)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "store").mkdir()
    return FolderPlace(tmp_path / "store")


@pytest.fixture(params=["folder", "bucket"])
def place(request):
    return request.getfixturevalue(request.param)
