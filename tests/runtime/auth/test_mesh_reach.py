"""A sender on a mesh that proves nothing reaches nothing of a user who calls over HTTP."""

import json
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from solace_agent_mesh_langgraph.files import make_artifacts
from solace_agent_mesh_langgraph.settings.storage import FileSettings
from solace_agent_mesh_langgraph.tasks import File
from tests.runtime.auth.routes import NOT_FOUND
from tests.runtime.cli.commands import command
from tests.support.http import HttpAgent, HttpCaller
from tests.support.signing import oidc_provider

GRAPHS = {"Tester": f"{Path(__file__).parent}/agents/agent.py:graph"}
AUTH = """
from langgraph_sdk import Auth

auth = Auth()
auth.authenticate(lambda authorization: authorization.removeprefix("Bearer "))
"""


@pytest.fixture
def serve(site, tmp_path):
    (tmp_path / "auth.py").write_text(AUTH)
    (tmp_path / "files").mkdir()
    stored = {"SAM_NAMESPACE": site.namespace, "SAM_ARTIFACT_DIR": tmp_path / "files"}
    stored["AGENT_STATE_DIR"] = tmp_path

    @asynccontextmanager
    async def serve(token, *, has_auth=False, **settings):
        auth = {"auth": {"path": "./auth.py:auth"}} if has_auth else {}
        (tmp_path / "langgraph.json").write_text(json.dumps({"graphs": GRAPHS} | auth))
        settings |= stored | {"SAM_TRANSPORTS": "solace,http", "SOLACE_BROKER_URL": site.url}
        with HttpAgent("", directory=tmp_path, **settings) as agent:
            async with HttpCaller(agent.url, token) as caller:
                yield caller

    serve.stored = stored
    return serve


@pytest.fixture(params=["auth", "oidc", "token"])
async def ada(request, serve):
    with oidc_provider() as provider:
        oidc = {"SAM_HTTP_OIDC_ISSUER": provider.url, "SAM_HTTP_OIDC_AUDIENCE": "tester"}
        async with {
            "auth": serve("ada", has_auth=True),
            "oidc": serve(provider.token(), **oidc),
            "token": serve("sesame", SAM_HTTP_TOKEN="sesame"),
        }[request.param] as caller:
            known_as = (await said(caller, "who"))[0]
            caller.user_id = f"auth:{known_as}" if request.param == "auth" else known_as
            caller.names = {caller.user_id, known_as}
            yield caller


async def said(caller, text, **options):
    return json.loads((await caller.ask(text, **options)).text)


async def from_peer(caller, text):
    """The agent calls itself on the mesh."""
    return json.loads((await said(caller, f"call Tester {text}", context="calls"))[1])


async def test_naming_her_gives_none_of_her_history_tasks_memories_or_files(
    ada, mesh, site, tmp_path
):
    artifacts = make_artifacts(FileSettings(directory=tmp_path / "files"), site.namespace)
    file = await artifacts.write(File("a.txt", content=b"private"), ada.user_id, "c")
    await ada.ask("remember tea", context="c")
    paused = await ada.ask("question", context="c", stream=False)

    for name in ada.names:
        assert await said(mesh, "history", context="c", user=name) == []
        assert await said(mesh, "remember poison", user=name) == ["poison"]
        assert (await mesh.get(paused.task_id, name)).error["code"] == NOT_FOUND
        read = await mesh.ask("files", user=name, files=[("a.txt", "text/plain", file.uri)])
        assert read.state == "failed"
        await mesh.cancel(paused.task_id, name)
        await mesh.cancel(paused.task_id, None)
        await mesh.session_event("deleted", session_id="c", user_id=name)
        await mesh.ask("echo after the event", context="c", user=name)

    assert (await ada.ask("Lyon", task_id=paused.task_id)).text == "Lyon"
    assert (await said(ada, "history", context="c"))[0] == "remember tea"
    assert await said(ada, "remember") == ["tea"]


async def test_what_peers_keep_for_her_is_out_of_reach_and_is_erased_with_her(ada, mesh, serve):
    await ada.ask("remember tea", context="c")
    await from_peer(ada, "remember wine")
    assert (await from_peer(ada, "history"))[0] == "remember wine"
    for name in ada.names:
        assert await said(mesh, "remember", user=name) == []

    listed = json.loads(command("tasks", "list", "--json", **serve.stored).stdout)
    [alias] = {task["user_id"] for task in listed if task["user_id"].startswith("via:")}
    assert await said(mesh, "history", context="c", user=alias) == []  # even if it is overheard

    report = command("erase", "--user", ada.user_id, "--yes", "--json", **serve.stored)
    assert "wine" in [key for *_, key in json.loads(report.stdout)["removed"]["store_items"]]
    assert await from_peer(ada, "history") == []


async def test_nobody_can_plant_memories_before_she_first_signs_in(serve, mesh):
    async with serve("ada", has_auth=True) as ada:
        for _ in range(2):
            assert await said(mesh, "remember poison", user="ada") == ["poison"]
        assert await said(ada, "remember") == []


async def test_an_earlier_user_of_the_mesh_keeps_their_memories_until_a_namesake_signs_in(
    serve, mesh
):
    async with serve(None):
        await mesh.ask("remember tea", user="bo")
    async with serve("bo", has_auth=True) as bo:
        for _ in range(2):
            assert await said(mesh, "remember", user="bo") == ["tea"]
        await bo.ask("remember private")
        assert await said(mesh, "remember", user="bo") == []
