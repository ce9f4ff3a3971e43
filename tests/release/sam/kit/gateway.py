"""A client of SAM's Web UI gateway, using the API that SAM's own front end uses."""

import base64
import json
import time
import uuid

import httpx

PATIENCE = 45


class Gateway:
    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(
            base_url=f"{url}/api/v1",
            timeout=PATIENCE,
            trust_env=False,
            event_hooks={"response": [httpx.Response.raise_for_status]},
        )

    def agents(self):
        """The cards of the discovered agents, by name."""
        return {card["name"]: card for card in self.http.get("/agentCards").json()}

    def chat(self, agent, session=None):
        return Chat(self.http, agent, session)

    def schedule(self, agent, text):
        task = {
            "name": uuid.uuid4().hex,
            "schedule_type": "cron",
            "schedule_expression": "0 0 1 6 *",  # due once a year, so it runs only on demand
            "target_agent_name": agent,
            "task_message": [{"type": "text", "text": text}],
        }
        return Schedule(self.http, task)


class Schedule:
    """A task of SAM's scheduler."""

    def __init__(self, http, task):
        self.http, self.runs = http, 0
        self.path = f"/scheduled-tasks/{http.post('/scheduled-tasks/', json=task).json()['id']}"

    def run(self):
        """Gives the scheduler's record of the run, once that has ended."""
        self.http.post(f"{self.path}/run")
        self.runs += 1
        deadline = time.monotonic() + PATIENCE
        while True:
            runs = self.http.get(f"{self.path}/executions").json()["executions"]
            if len(runs) == self.runs and runs[0]["completed_at"]:
                return runs[0]
            assert time.monotonic() < deadline, f"the run has not ended: {runs}"
            time.sleep(0.2)


class Chat:
    """One session with one agent. The gateway names it on the first message or upload."""

    def __init__(self, http, agent, session=None):
        self.http, self.agent, self.id = http, agent, session

    def say(self, text, *files):
        """Send a message and wait for the end of the reply."""
        return self.start(text, *files).wait()

    def start(self, text, *files):
        message = {
            "kind": "message",
            "role": "user",
            "messageId": uuid.uuid4().hex,
            "contextId": self.id,
            "parts": [{"kind": "text", "text": text}, *files],
            "metadata": {"agent_name": self.agent},
        }
        call = _rpc("message/stream", message=message)
        task = self.http.post("/message:stream", json=call).json()["result"]
        self.id = task["contextId"]
        return Reply(self.http, task["id"])

    def upload(self, name, content, mime_type="text/plain"):
        """Store a file, and return the message part that refers to it."""
        stored = self.http.post(
            "/artifacts/upload",
            data={"sessionId": self.id or "", "filename": name},
            files={"upload_file": (name, content, mime_type)},
        ).json()
        self.id = stored["sessionId"]
        return {"kind": "file", "file": {"name": name, "mimeType": mime_type, "uri": stored["uri"]}}

    def files(self):
        """The chat's file list, by name."""
        return {file["filename"]: file for file in self.http.get(f"/artifacts/{self.id}").json()}

    def download(self, name):
        return self.http.get(f"/artifacts/{self.id}/{name}").content

    def delete(self):
        self.http.delete(f"/sessions/{self.id}")


class Reply:
    """The events of one task. The gateway keeps them until they are read."""

    def __init__(self, http, task_id):
        self.http, self.task_id = http, task_id
        self.parts = []  # of all status updates so far
        self.task = None  # the final one
        self._events = self._read_events()

    def wait(self, until=lambda reply: False):
        """Read events to the end, or until the condition holds."""
        while not (self.task or until(self)):
            event = next(self._events)
            assert "error" not in event, event
            result = event.get("result", {})
            if result.get("kind") == "task":
                self.task = result
                self._events.close()
            elif result.get("kind") == "status-update":
                self.parts += _parts(result)
        return self

    def cancel(self):
        self.http.post(f"/tasks/{self.task_id}:cancel", json=_rpc("tasks/cancel", id=self.task_id))
        return self.wait()

    @property
    def state(self):
        return self.task["status"]["state"]

    @property
    def text(self):
        """The final Task's text."""
        return "".join(part.get("text", "") for part in _parts(self.task))

    @property
    def deltas(self):
        return [part["text"] for part in self.parts if part["kind"] == "text"]

    @property
    def files(self):
        """The content of the files that were streamed to the chat, by name."""
        files = (part["file"] for part in self.parts if part["kind"] == "file")
        return {file["name"]: base64.b64decode(file["bytes"]) for file in files}

    @property
    def status_lines(self):
        return [signal["status_text"] for signal in self.signals("agent_progress_update")]

    def signals(self, kind):
        data = (part["data"] for part in self.parts if part["kind"] == "data")
        return [signal for signal in data if signal.get("type") == kind]

    def _read_events(self):
        deadline = time.monotonic() + PATIENCE
        with self.http.stream("GET", f"/sse/subscribe/{self.task_id}") as stream:
            for line in stream.iter_lines():
                # The gateway's pings keep a read from ever timing out.
                assert time.monotonic() < deadline, f"no final reply after {self.parts}"
                if line.startswith("data: "):
                    yield json.loads(line.removeprefix("data: "))


def _parts(event):
    return event["status"].get("message", {}).get("parts", [])


def _rpc(method, **params):
    return {"jsonrpc": "2.0", "id": "1", "method": method, "params": params}
