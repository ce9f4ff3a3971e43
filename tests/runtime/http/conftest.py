import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.http import HttpAgent


@pytest.fixture(scope="session")
def agent():
    """Shared by the tests that only talk to it."""
    settings = {
        "SAM_HTTP_TOKEN": "open-sesame",
        "SAM_PUSH_ALLOW_LIST": "127.0.0.1",
        "SAM_MAX_REQUEST_BYTES": 200_000,
        "SOLACE_BROKER_URL": "neither needed nor checked",
    }
    with HttpAgent(**settings) as agent:
        yield agent


@pytest.fixture
async def caller(agent):
    async with agent.caller() as caller:
        yield caller


@pytest.fixture
def start():
    """Starts agents of the test's own, side by side."""
    with ExitStack() as stack:

        def start(count=1, **options):
            agents = [HttpAgent(**options).launch() for _ in range(count)]
            for each in agents:
                stack.push(each)
            for each in agents:
                each.wait_for_log(each.ready)
            return agents if count > 1 else agents[0]

        yield start


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        self.server.received.append((self.path, self.headers, body))
        self.send_response(status)
        self.send_header("location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def webhook():
    """Has `url`, the `received` requests, and the `statuses` with which to answer the next."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.received, server.statuses = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
