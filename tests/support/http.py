"""A caller over HTTP that writes A2A 0.3 itself, sharing no code with the agent's."""

import asyncio
import json
import re
from contextlib import ExitStack

import httpx

from .agent import AgentProcess
from .exchange import Exchange, message_parts, until
from .fixtures import AGENTS
from .mesh import new_id


class HttpAgent(AgentProcess):
    """An agent that serves only HTTP, on a free port."""

    def __init__(
        self, graph="tester.py:graph", *, directory=AGENTS, command=None, fresh=False, **env
    ):
        settings = {"SAM_TRANSPORTS": "http", "SAM_HTTP_PORT": 0, "AGENT_GRAPH": graph}
        super().__init__(
            directory, settings | env, command=command, ready="speaks A2A at", fresh=fresh
        )

    @property
    def url(self):
        return re.search(r"speaks A2A at (\S+)", self.log)[1]

    def caller(self):
        return HttpCaller(self.url, self.env.get("SAM_HTTP_TOKEN"))


class HttpSite(ExitStack):
    """As `Site` is for the mesh."""

    def start(self, *args, **options):
        self.agent = self.enter_context(HttpAgent(*args, SAM_NAMESPACE=new_id(), **options))
        return self.agent

    def caller(self):
        return self.agent.caller()


class HttpExchange(Exchange):
    """A stream's reply is the task as a client puts it together from the events."""

    def __init__(self):
        super().__init__(None, None)
        self.events, self.closed = [], False
        self._artifacts = {}

    def add(self, response, *, streamed):
        result = response.get("result")
        self.events.append(result)
        if isinstance(result, dict) and result.get("kind") == "task":
            self.task_id, self.context_id = result["id"], result["contextId"]
            self._artifacts = {each["artifactId"]: each for each in result.get("artifacts", ())}
        if not (streamed and result):
            self.replies.append(response)
        elif result.get("final"):
            task = {"status": result["status"], "artifacts": [*self._artifacts.values()]}
            ids = {"id": result["taskId"], "contextId": result["contextId"]}
            self.replies.append({"result": ids | task})
        elif result.get("kind", "task") != "task":
            self.add_update(result)
            if artifact := result.get("artifact"):
                name = artifact["artifactId"]
                before = self._artifacts[name]["parts"] if result["append"] else []
                self._artifacts[name] = artifact | {"parts": before + artifact["parts"]}

    @property
    def files(self):
        return self._final("file")

    @property
    def deltas(self):
        """Without a last chunk that replaces the others with the answer alone."""
        chunks = [each for each in self.updates if "artifact" in each]
        added = chunks[:1] + [each for each in chunks[1:] if each["append"]]
        return [text for each in added if (text := each["artifact"]["parts"][0].get("text"))]

    @property
    def statuses(self):
        messages = (each.get("status", {}).get("message") for each in self.updates)
        return [message["parts"][0]["text"] for message in messages if message]

    def _final(self, kind):
        said = self.task["status"].get("message")
        artifacts = self.task.get("artifacts", ())
        holders = [said] if said and kind != "file" else artifacts
        return [part[kind] for each in holders for part in each["parts"] if kind in part]


class HttpCaller:
    def __init__(self, url, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.AsyncClient(base_url=url, headers=headers, timeout=60)
        self._readers = []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for reader in self._readers:
            reader.cancel()
        await asyncio.gather(*self._readers, return_exceptions=True)
        await self.http.aclose()

    async def card(self):
        return (await self.http.get("/.well-known/agent-card.json")).json()

    async def ask(self, text=None, **options):
        return await (await self.send(text, **options)).ended()

    async def send(
        self,
        text=None,
        *,
        context=None,
        data=None,
        files=(),
        parts=None,
        stream=True,
        task_id=None,
        message_id=None,
        metadata=None,
        headers=None,
        **configuration,
    ):
        message = {
            "kind": "message",
            "role": "user",
            "messageId": message_id or new_id(),
            "contextId": context,
            "taskId": task_id,
            "parts": parts or message_parts(text, data, files),
            "metadata": metadata,
        }
        params = {"message": message, "configuration": configuration}
        return await self.call("message/stream" if stream else "message/send", params, headers)

    async def cancel(self, task_id):
        return await self.call("tasks/cancel", {"id": task_id})

    async def get(self, task_id, **params):
        return await self.call("tasks/get", {"id": task_id, **params})

    async def resubscribe(self, task_id):
        return await self.call("tasks/resubscribe", {"id": task_id})

    async def call(self, method, params, headers=None):
        """Returns with the reply, or with a stream's first event."""
        exchange = HttpExchange()
        body = {"jsonrpc": "2.0", "id": new_id(), "method": method, "params": params}
        exchange.reader = asyncio.create_task(self._read(body, headers, exchange))
        self._readers.append(exchange.reader)
        await until(lambda: exchange.events or exchange.reader.done(), 60)
        if exchange.reader.done():
            exchange.reader.result()
        return exchange

    async def _read(self, body, headers, exchange):
        async with self.http.stream("POST", "/", json=body, headers=headers) as response:
            exchange.response = response
            if response.headers["content-type"].startswith("text/event-stream"):
                async for line in response.aiter_lines():
                    if line.startswith("data: "):
                        exchange.add(json.loads(line.removeprefix("data: ")), streamed=True)
            else:
                exchange.add(json.loads(await response.aread()), streamed=False)
        exchange.closed = True
