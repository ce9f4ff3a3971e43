"""The examples on the pages about running an agent work."""

import asyncio
import json
import socket

import uvicorn

from tests.manual.pages import blocks, shell


async def test_the_mounted_app_answers_the_curl_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [program], [send] = blocks("docs/http.md", "python"), blocks("docs/http.md", "sh")
    [watch] = blocks("docs/operations.md", "sh")
    exec(program, names := {})
    server = uvicorn.Server(uvicorn.Config(names["app"], log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}/agent"
        serving = asyncio.create_task(server.serve([listener]))
        try:
            send = send.replace("localhost:10000", f"--max-time 30 {address}/")
            reply = await asyncio.to_thread(shell, send, tmp_path)
            watch = watch.replace("localhost:10000", f"--max-time 30 --fail {address}")
            metrics = await asyncio.to_thread(shell, watch, tmp_path)
        finally:
            server.should_exit = True
            await serving
    assert json.loads(reply)["result"]["task"]["artifacts"][0]["parts"][0]["text"] == "Hello!"
    assert "sam_turns_total" in metrics


def test_the_brokers_properties_can_be_extended():
    [program] = blocks("docs/broker.md", "python")
    exec(program, names := {})
    assert names["properties"]["solace.messaging.transport.host"]
