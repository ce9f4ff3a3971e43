"""One request and what came back for it, in the A2A 0.3 form, whichever the transport."""

import asyncio
import base64
import time


async def until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        await asyncio.sleep(0.005)
    return value


def message_parts(text=None, data=None, files=()):
    """`files` are (name, MIME type, bytes or URI)."""
    parts = [] if text is None else [{"kind": "text", "text": text}]
    if data is not None:
        parts.append({"kind": "data", "data": data})
    for name, mime_type, source in files:
        is_uri = isinstance(source, str)
        where = {"uri": source} if is_uri else {"bytes": base64.b64encode(source).decode()}
        parts.append({"kind": "file", "file": {"name": name, "mimeType": mime_type, **where}})
    return parts


class Exchange:
    def __init__(self, task_id, context_id):
        self.task_id, self.context_id = task_id, context_id
        self.updates = []  # status-update events
        self.replies = []  # JSON-RPC responses that end the exchange
        self.late = []  # updates that came after a reply

    def add_update(self, update):
        (self.late if self.replies else self.updates).append(update)

    async def ended(self, timeout=30):
        await until(lambda: self.replies, timeout)
        return self

    async def reached(self, status_text):
        """Waits for a line that the graph gave its stream writer."""
        await until(lambda: status_text in self.statuses or self.replies)
        assert status_text in self.statuses, self.replies
        return self

    @property
    def task(self):
        return self.replies[0]["result"]

    @property
    def error(self):
        return self.replies[0]["error"]

    @property
    def state(self):
        return self.task["status"]["state"]

    @property
    def text(self):
        return "".join(self._final("text"))

    @property
    def data(self):
        return self._final("data")

    @property
    def files(self):
        """As SAM 1.28 shows them: those of the Task count only if none was streamed."""
        return self._streamed("file") or self._final("file")

    @property
    def deltas(self):
        return self._streamed("text")

    @property
    def signals(self):
        return self._streamed("data")

    @property
    def statuses(self):
        return [each["status_text"] for each in self.signals if "status_text" in each]

    def _final(self, kind):
        return [part[kind] for part in self.task["status"]["message"]["parts"] if kind in part]

    def _streamed(self, kind):
        messages = (update["status"].get("message", {}) for update in self.updates)
        return [part[kind] for each in messages for part in each.get("parts", ()) if kind in part]
