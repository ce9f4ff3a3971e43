"""The requests that the providers' real clients make of uploads."""

import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_aws import ChatBedrockConverse
from langchain_openai import ChatOpenAI

from solace_agent_mesh_langgraph.engine.current import Task
from solace_agent_mesh_langgraph.graph.messages import user_message
from solace_agent_mesh_langgraph.tasks import File

PDF = File("Q3  报告_" + "x" * 300 + ".pdf", "application/octet-stream; name=x", b"%PDF-1.4")
PNG = File("a.jpg", "image/jpg", b"\x89PNG\0\0")
PDF_64, PNG_64 = "JVBERi0xLjQ=", "iVBORwAA"


@pytest.fixture
def request_of():
    """Gives the body that a client sends for two messages, each with the same three files."""
    bodies = []

    class Refuses(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_error(400)

    def request_of(client_for):
        tasks = (Task(each, "c", "m", "u", {}, "read", [], [PDF, PNG, PDF]) for each in "ab")
        with suppress(Exception):
            client = client_for(f"http://127.0.0.1:{server.server_port}")
            client.invoke([user_message(task, task.task_id) for task in tasks])
        return bodies[0]

    with HTTPServer(("127.0.0.1", 0), Refuses) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield request_of
        server.shutdown()


def test_openai_chat_completions(request_of):
    body = request_of(lambda url: ChatOpenAI(model="m", base_url=url, api_key="k"))
    pdf = {"file_data": f"data:application/pdf;base64,{PDF_64}", "filename": PDF.name}
    assert body["messages"][0]["content"][1:3] == [
        {"type": "file", "file": pdf},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG_64}"}},
    ]


def test_openai_responses(request_of):
    body = request_of(
        lambda url: ChatOpenAI(model="m", base_url=url, api_key="k", use_responses_api=True)
    )
    pdf = {"file_data": f"data:application/pdf;base64,{PDF_64}", "filename": PDF.name}
    assert body["input"][0]["content"][1:3] == [
        {"type": "input_file", **pdf},
        {"type": "input_image", "image_url": f"data:image/png;base64,{PNG_64}"},
    ]


def test_anthropic(request_of):
    body = request_of(lambda url: ChatAnthropic(model="m", base_url=url, api_key="k"))
    assert body["messages"][0]["content"][1:3] == [
        {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": data}}
        for kind, media_type, data in [
            ("document", "application/pdf", PDF_64),
            ("image", "image/png", PNG_64),
        ]
    ]


def test_bedrock(request_of):
    login = {"region_name": "us-east-1", "aws_access_key_id": "k", "aws_secret_access_key": "k"}
    body = request_of(
        lambda url: ChatBedrockConverse(model="anthropic.claude", endpoint_url=url, **login)
    )
    blocks = [block for message in body["messages"] for block in message["content"]]
    documents = [block["document"] for block in blocks if "document" in block]
    names = {each.pop("name") for each in documents}
    assert documents == [{"format": "pdf", "source": {"bytes": PDF_64}}] * 4
    assert {"image": {"format": "png", "source": {"bytes": PNG_64}}} in blocks
    assert len(names) == 4
    assert all(re.fullmatch(r"(?!.*  )[A-Za-z0-9()\[\] -]{1,200}", name) for name in names)
