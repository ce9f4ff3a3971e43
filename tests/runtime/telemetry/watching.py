"""What an operator's tools see of an agent: its probes, its metrics and what it uploads."""

import asyncio
import json
import re
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from prometheus_client.parser import text_string_to_metric_families


class Probe:
    """For an agent started with SAM_HTTP_PORT=0."""

    def __init__(self, agent):
        self.url = re.search(r"(?:are|A2A) at (http://127\.0\.0\.1:\d+)", agent.log)[1]

    async def get(self, path, timeout=20):
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=timeout) as client:
            return await client.get(self.url + path)

    async def status(self, path):
        return (await self.get(path)).status_code

    async def becomes(self, path, status):
        deadline = time.monotonic() + 30
        while await self.status(path) != status:
            assert time.monotonic() < deadline, f"{path} never gave {status}"
            await asyncio.sleep(0.05)

    async def metrics(self):
        """Each value, under its name and the values of its labels."""
        families = text_string_to_metric_families((await self.get("/metrics")).text)
        samples = (sample for family in families for sample in family.samples)
        return {" ".join([each.name, *each.labels.values()]): each.value for each in samples}

    async def idle_metrics(self):
        """A turn is counted after the broker has confirmed its reply."""
        deadline = time.monotonic() + 30
        while (metrics := await self.metrics())["sam_tasks_in_flight"]:
            assert time.monotonic() < deadline, "a task is still in flight"
            await asyncio.sleep(0.05)
        return metrics


@dataclass
class Upload:
    path: str
    headers: dict
    body: bytes


class Collector:
    """A loopback server that keeps what is posted to it."""

    def __init__(self):
        self.uploads = uploads = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.answer(json.dumps({"version": "0.12.0"}).encode())

            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                headers = {name.lower(): value for name, value in self.headers.items()}
                uploads.append(Upload(self.path, headers, body))
                self.answer(b"")

            def answer(self, body):
                self.send_response(200)
                self.send_header("content-length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
