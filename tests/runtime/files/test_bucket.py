import asyncio
import socket
import subprocess
from datetime import timedelta

import obstore
import pytest
from azure.storage.blob import generate_container_sas

from solace_agent_mesh_langgraph.errors import TaskError
from solace_agent_mesh_langgraph.files.gcs_azure import open_azure
from solace_agent_mesh_langgraph.files.s3 import Boto3Client
from solace_agent_mesh_langgraph.settings.storage import FileSettings
from solace_agent_mesh_langgraph.tasks import File
from tests.runtime.files.emulators import ACCOUNT, ACCOUNT_KEY
from tests.support.broker import free_port

NOTE = File("note.txt", "text/plain", b"hello")


@pytest.mark.parametrize(
    ("namespace", "sam2", "root"),
    [("dev/", False, "dev"), ("/acme/dev/", False, "acme/dev"), ("acme/dev", True, "dev")],
)
async def test_keys_and_metadata_are_sams(bucket, namespace, sam2, root):
    artifacts = bucket.open(namespace)
    stored = await artifacts.write(NOTE, "ann", "chat", sam2=sam2)

    assert bucket.metadata(f"{root}/ann/chat/note.txt/0") == {
        "original_filename": "note.txt",
        "user_id": "ann",
        "session_id": "chat",
        "version": "0",
    }
    assert (await artifacts.read(stored.uri, "ann")).content == b"hello"


async def test_a_missing_bucket_is_named_in_the_log_only(bucket, caplog):
    with pytest.raises(TaskError, match="could not be read") as failure:
        await bucket.open(own_bucket="absent").read_named("a", 0, "ann", "chat")

    assert "absent" not in str(failure.value)
    assert "bucket absent" in caplog.text


async def test_a_silent_server_does_not_hold_up_the_event_loop(bucket):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        artifacts = bucket.open(
            **bucket.settings_for(f"http://127.0.0.1:{server.getsockname()[1]}")
        )
        reading = asyncio.create_task(artifacts.read_named("a", 0, "ann", "chat"))
        connection, _ = await asyncio.get_running_loop().sock_accept(server)
        assert not reading.done()
        connection.close()

    with pytest.raises(TaskError, match="could not be read"):
        await reading


async def test_a_large_file_is_written_conditionally_too(bucket, monkeypatch):
    artifacts, large = bucket.open(), File("a", content=b"x" * 6_000_000)
    bucket.put("demo/ann/chat/a/0", b"from another replica")
    monkeypatch.setattr(artifacts._storage, "versions", lambda key: [])

    stored = await artifacts.write(large, "ann", "chat")
    assert (await artifacts.read(stored.uri, "ann")).content == large.content
    assert bucket.get("demo/ann/chat/a/0")[0] == b"from another replica"


@pytest.mark.tools
async def test_azure_takes_a_shared_access_signature_and_never_logs_it(
    azure, azurite_endpoint, caplog
):
    sas = generate_container_sas(
        ACCOUNT, azure.name, ACCOUNT_KEY, permission="rcwl", expiry="2100-01-01T00:00:00Z"
    )

    def open_at(endpoint):
        login = f"BlobEndpoint={endpoint}/{ACCOUNT}/;SharedAccessSignature={sas}"
        return azure.open(azure_connection_string=login)

    await open_at(azurite_endpoint).write(NOTE, "ann", "chat")
    assert azure.get("demo/ann/chat/note.txt/0") == (b"hello", "text/plain")
    for endpoint in (azurite_endpoint, f"http://127.0.0.1:{free_port()}"):
        with pytest.raises(TaskError, match="could be deleted"):
            await open_at(endpoint).erase_user("ann")
    assert f"bucket {azure.name}" in caplog.text
    assert "sig=" not in caplog.text


@pytest.fixture
def graphs_variables(monkeypatch):
    """What a graph may have for its own use of a cloud. Nothing listens at the address."""
    nowhere = f"http://127.0.0.1:{free_port()}"
    addresses = "AZURE_ENDPOINT AZURE_AUTHORITY_HOST GOOGLE_BASE_URL AWS_ENDPOINT_URL"
    logins = """AZURE_STORAGE_TOKEN AZURE_CLIENT_ID AZURE_CLIENT_SECRET AZURE_TENANT_ID
        GOOGLE_APPLICATION_CREDENTIALS GOOGLE_SERVICE_ACCOUNT SERVICE_ACCOUNT"""
    for names, value in ((addresses, nowhere), (logins, "the-graphs-own")):
        for name in names.split():
            monkeypatch.setenv(name, value)
    return nowhere


async def test_the_graphs_variables_do_not_reach_the_store(bucket, graphs_variables):
    await bucket.open().write(NOTE, "ann", "chat")

    assert bucket.get("demo/ann/chat/note.txt/0") == (b"hello", "text/plain")
    inherited = subprocess.check_output(["printenv", "AZURE_ENDPOINT"], text=True)
    assert inherited.strip() == graphs_variables


def test_nor_do_they_replace_a_clouds_own_address(graphs_variables):
    settings = FileSettings(kind="azure", azure_account="acme", azure_key=ACCOUNT_KEY)
    store = open_azure("files", settings)._store
    signed = obstore.sign(store, "GET", "a", timedelta(minutes=1))  # with a key, it sends nothing
    assert signed.startswith("https://acme.blob.core.windows.net/files/a?")


@pytest.fixture
def careless(s3, monkeypatch):
    """A store on which every conditional write succeeds."""
    put = Boto3Client.put
    monkeypatch.setattr(Boto3Client, "put", lambda *given, overwrite: put(*given, overwrite=True))
    return s3


async def test_writers_keep_their_bytes_where_the_condition_is_ignored(careless):
    files = [File("a.txt", content=b"%d" % number) for number in range(6)]
    replicas = [careless.open() for _ in files]  # they share nothing but the bucket
    for replica in replicas:
        await replica.erase_user("nobody")  # connects, so that all then write at once
    writes = (each.write(file, "ann", "chat") for each, file in zip(replicas, files, strict=True))
    stored = await asyncio.gather(*writes)

    for file, receipt in zip(files, stored, strict=True):
        assert (await replicas[0].read(receipt.uri, "ann")).content == file.content
    assert len(careless.keys()) == 12  # each with its companion, and no claim


async def test_a_version_is_not_written_twice_there(careless, monkeypatch):
    artifacts = careless.open()
    careless.put("demo/ann/chat/note.txt/0", b"from another replica")
    monkeypatch.setattr(artifacts._storage, "versions", lambda key: [])

    assert (await artifacts.write(NOTE, "ann", "chat")).uri.endswith("version=1")


async def test_a_writer_that_died_holds_up_nobody(s3, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Boto3Client, "delete", lambda *_: None)
        await s3.open().write(NOTE, "ann", "chat")
    await s3.open().erase_user("ann")  # only the claim is left

    assert (await s3.open().write(NOTE, "ann", "chat")).uri.endswith("version=1")
