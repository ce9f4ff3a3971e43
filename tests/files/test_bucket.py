import asyncio
import socket

import pytest

from solace_agent_mesh_langgraph.errors import TaskError
from solace_agent_mesh_langgraph.tasks import File

NOTE = File("note.txt", "text/plain", b"hello")


@pytest.mark.parametrize(
    ("namespace", "sam2", "root"),
    [("dev/", False, "dev"), ("/acme/dev/", False, "acme/dev"), ("acme/dev", True, "dev")],
)
async def test_keys_and_metadata_are_sams(bucket, namespace, sam2, root):
    artifacts = bucket.open(namespace)
    stored = await artifacts.write(NOTE, "ann", "chat", sam2=sam2)

    head = bucket.s3.head_object(Bucket=bucket.name, Key=f"{root}/ann/chat/note.txt/0")
    # The test server turns the underscores of a header's name into hyphens.
    assert {name.replace("-", "_"): value for name, value in head["Metadata"].items()} == {
        "original_filename": "note.txt",
        "user_id": "ann",
        "session_id": "chat",
        "version": "0",
    }
    assert (await artifacts.read(stored.uri, "ann")).content == b"hello"


async def test_a_missing_bucket_is_named_in_the_log_only(bucket, caplog):
    with pytest.raises(TaskError, match="could not be read") as failure:
        await bucket.open(bucket="absent").read_named("a", 0, "ann", "chat")

    assert "absent" not in str(failure.value)
    assert "bucket absent" in caplog.text


async def test_a_silent_server_does_not_hold_up_the_event_loop(bucket):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        artifacts = bucket.open(endpoint=f"http://127.0.0.1:{server.getsockname()[1]}")
        reading = asyncio.create_task(artifacts.read_named("a", 0, "ann", "chat"))
        connection, _ = await asyncio.get_running_loop().sock_accept(server)
        assert not reading.done()
        connection.close()

    with pytest.raises(TaskError, match="could not be read"):
        await reading
