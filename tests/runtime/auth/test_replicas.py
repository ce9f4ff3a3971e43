"""Two replicas that each serve two graphs, with users proved on both transports."""

import asyncio
import json
import re
from contextlib import AsyncExitStack
from pathlib import Path

from tests.runtime.auth.routes import NOT_FOUND, assert_unreachable
from tests.runtime.auth.stored import everything_in
from tests.runtime.telemetry.watching import Collector
from tests.support.http import HttpCaller
from tests.support.signing import Gateway, oidc_provider

GRAPH = f"{Path(__file__).parent}/agents/agent.py:factory"


async def test_users_stay_apart_and_no_token_is_kept_or_exported(
    site, mesh, postgres_server, tmp_path
):
    (tmp_path / "langgraph.json").write_text(
        json.dumps({"graphs": {"Tester": GRAPH, "Two": GRAPH}})
    )
    database = postgres_server.new_database()
    async with AsyncExitStack() as stack:
        provider, traces, hooks = map(
            stack.enter_context, (oidc_provider(), Collector(), Collector())
        )
        settings = {
            "SAM_TRANSPORTS": "solace,http",
            "SAM_HTTP_PORT": 0,
            "SAM_DATABASE_URL": database,
            "SAM_QUEUE_TYPE": "shared",
            "TRUST_MANAGER_ENABLED": "true",
            "SAM_HTTP_OIDC_ISSUER": provider.url,
            "SAM_HTTP_OIDC_AUDIENCE": "tester",
            "SAM_PUSH_ALLOW_LIST": "127.0.0.1",
            "SAM_SHUTDOWN_GRACE_SECONDS": 0,
            "LOG_LEVEL": "DEBUG",
            "OTEL_EXPORTER_OTLP_ENDPOINT": traces.url,
            "LANGSMITH_ENDPOINT": traces.url,
            "LANGSMITH_TRACING": "true",
            "LANGSMITH_API_KEY": "smith-key",
            "LANGSMITH_DISABLE_RUN_COMPRESSION": "true",
        }
        replicas = [site.process("*", directory=tmp_path, **settings).launch() for _ in range(2)]
        for each in replicas:
            stack.callback(each.kill)
        for each in replicas:
            await asyncio.to_thread(each.wait_for_log, "Two speaks A2A")
        gateway = await stack.enter_async_context(Gateway(mesh).announcing())

        def login(replica, agent, user):
            url = re.search(rf"{agent} speaks A2A at (\S+)", replicas[replica].log)[1]
            return stack.push_async_exit(HttpCaller(url, provider.token(user)))

        ada, hook = login(0, "Tester", "ada"), {"id": "hook", "url": hooks.url}
        user_id, *_ = json.loads((await ada.ask("user", context="c")).text)
        running = await ada.send("sleep 60", context="c", pushNotificationConfig=hook)
        await running.reached("sleeping")
        for where in [(1, "Tester", "eve"), (0, "Two", "eve"), (1, "Two", "ada")]:
            await assert_unreachable(login(*where), running.task_id, "c", hook)

        on_mesh = await gateway.ask("call Two who", context="c", claims={"scopes": ["agent:*"]})
        assert json.loads(json.loads(on_mesh.text)[1])[:2] == ["ada", "ada"]
        assert (await ada.get(on_mesh.task_id)).error["code"] == NOT_FOUND
        for task, user in [(running, "ada"), (on_mesh, "eve")]:
            proof = gateway.proof(task.task_id, user)
            for method in ("tasks/get", "tasks/cancel"):
                asked = await mesh.call(method, {"id": task.task_id}, None, proof)
                assert (await asked.ended()).error["code"] == NOT_FOUND
        for scope, peers in [("agent:Two:invoke", ["peer_Two"]), ("hr:read", [])]:
            built = await gateway.ask("built", "bo", claims={"scopes": [scope]})
            assert json.loads(built.text) == [True, None, ["built"], "bo", peers]
        assert (await gateway.ask("history", "eve", context="c")).text == "[]"
        for name in (user_id, "auth:ada"):
            posing = await gateway.ask("history", name, context="c")
            assert posing.error["message"] == "Authentication failed"

        assert not (running.replies or hooks.uploads)
        assert (await login(1, "Tester", "ada").cancel(running.task_id)).state == "canceled"
        await asyncio.gather(*(asyncio.to_thread(each.stop) for each in replicas))

    places = {"log": "".join(each.log for each in replicas), "database": everything_in(database)}
    for name, path in [("spans", "/v1/traces"), ("LangSmith", "/runs/multipart")]:
        places[name] = repr([each.body for each in traces.uploads if each.path == path])
    assert "langgraph_auth_user_id" in places["database"]  # so a token there would show
    for name, text in places.items():
        assert on_mesh.task_id in text or "call Two who" in text, name
        assert not re.search(r"eyJ[\w-]+\.eyJ", text), name
