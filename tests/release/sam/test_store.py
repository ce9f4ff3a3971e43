"""SAM works over the development broker, and shares its artifact store with `Artifacts`."""

import pytest

from solace_agent_mesh_langgraph.files import make_artifacts
from solace_agent_mesh_langgraph.settings.storage import FileSettings
from solace_agent_mesh_langgraph.tasks import File
from tests.release.sam.kit import NAMESPACE, USER


@pytest.fixture
def artifacts(sam):
    return make_artifacts(FileSettings(directory=sam.artifact_dir), NAMESPACE)


def test_the_orchestrator_reaches_a_native_agent(gateway):
    reply = gateway.chat("OrchestratorAgent").say("ask EchoAgent: hello")

    assert (reply.state, reply.text) == ("completed", "echo: hello")


async def test_sam_lists_and_serves_a_written_file(gateway, artifacts):
    chat = gateway.chat("EchoAgent")
    chat.upload("totals.csv", b"old", "text/csv")

    await artifacts.write(File("totals.csv", "text/csv", b"a,b\n1,2\n"), USER, chat.id)

    [listed] = chat.files().values()
    assert (listed["filename"], listed["version"]) == ("totals.csv", 1)
    assert (listed["mime_type"], listed["size"]) == ("text/csv", 8)
    assert chat.download("totals.csv") == b"a,b\n1,2\n"


@pytest.mark.parametrize(
    "name", ["a.bin", "my notes #1?.bin", "100%25.bin", "9\u202fAM 报告.bin", "user:shared.bin"]
)
async def test_an_upload_is_read_by_its_uri_and_by_its_name(gateway, artifacts, name):
    chat = gateway.chat("EchoAgent")
    uri = chat.upload(name, b"\0\xff", "application/x-test")["file"]["uri"]

    for file in await artifacts.read(uri, USER), await artifacts.read_named(name, 0, USER, chat.id):
        assert (file.name, file.mime_type, file.content) == (name, "application/x-test", b"\0\xff")
