import json
from email import message_from_bytes


def posted_runs(collector):
    for upload in collector.uploads:
        head = f"content-type: {upload.headers['content-type']}\r\n\r\n".encode()
        parts = {
            part.get_param("name", header="content-disposition"): part.get_payload(decode=True)
            for part in message_from_bytes(head + upload.body).walk()
        }
        for name, body in parts.items():
            if name and name.startswith("post.") and name.count(".") == 1:
                yield json.loads(body) | {"extra": json.loads(parts[f"{name}.extra"])}


async def test_langsmith_works_from_its_usual_variables(site, mesh, collector):
    agent = site.start(
        "tools.py:graph",
        LANGSMITH_TRACING="true",
        LANGSMITH_ENDPOINT=collector.url,
        LANGSMITH_API_KEY="smith-key",
        LANGSMITH_PROJECT="shop",
    )
    properties = {"authToken": "callers-token"}
    asked = await mesh.ask('[["add", {"a": 1, "b": 2}]]', properties=properties)
    assert agent.stop() == 0
    runs = list(posted_runs(collector))
    [root] = [run for run in runs if not run.get("parent_run_id")]
    assert (root["name"], root["session_name"]) == ("Tester", "shop")
    assert root["extra"]["metadata"]["thread_id"] == asked.context_id
    assert {"ToolUser", "add"} <= {run["name"] for run in runs}
    assert {each.headers["x-api-key"] for each in collector.uploads} == {"smith-key"}
    assert not any(b"callers-token" in each.body for each in collector.uploads)
