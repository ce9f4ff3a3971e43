"""A caller on the mesh that writes SAM's messages itself, sharing no code with the agent's."""

import json
import time
import uuid

from solace_agent_mesh_langgraph.mesh.solace import Connection, QueueSpec

from .exchange import Exchange, message_parts, until


def new_id(prefix=""):
    return prefix + uuid.uuid4().hex


class MeshCaller:
    def __init__(self, url, namespace, agent="Tester"):
        self.namespace, self.agent = namespace, agent
        self.base = f"{namespace.rstrip('/')}/a2a/v1"
        self.cards = []
        self._gateway = new_id()
        self._exchanges = {}
        self.connection = Connection(
            {
                "solace.messaging.transport.host": url,
                "solace.messaging.service.vpn-name": "default",
                "solace.messaging.authentication.basic.username": "default",
                "solace.messaging.authentication.basic.password": "default",
            }
        )

    async def __aenter__(self):
        await self.connection.open()
        topics = [f"{self.base}/gateway/*/{self._gateway}/>"]
        await self.connection.consume(QueueSpec(None, shared=False), topics, self._on_message)
        return self

    async def __aexit__(self, *_):
        await self.connection.close(1)

    async def card(self):
        """The next card that is published."""
        seen = len(self.cards)
        if not seen:
            await self.connection.subscribe([f"{self.base}/discovery/>"], self.cards.append)
        await until(lambda: len(self.cards) > seen)
        return json.loads(self.cards[-1].payload)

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
        user="ada",
        metadata=None,
        properties=None,
    ):
        task_id, context = task_id or new_id("gdk-task-"), context or new_id("web-session-")
        message = {
            "kind": "message",
            "role": "user",
            "messageId": f"message-{task_id}",
            "contextId": context,
            "parts": parts or message_parts(text, data, files),
            "metadata": metadata or {},
        }
        method = "message/stream" if stream else "message/send"
        properties = {"userId": user, "timestamp": int(time.time() * 1000)} | (properties or {})
        exchange = await self.call(method, {"message": message}, task_id, properties)
        exchange.context_id = context
        return exchange

    async def delegate(self, text=None, *, parent=None, by="Orchestrator", **options):
        """As a native agent calls a peer."""
        metadata = {"sessionBehavior": "RUN_BASED", "parentTaskId": parent or new_id()}
        return await self.send(
            text,
            stream=False,
            task_id=new_id("a2a_subtask_"),
            metadata=metadata | options.pop("metadata", {}),
            properties={"delegating_agent_name": by} | options.pop("properties", {}),
            **options,
        )

    async def cancel(self, task_id, user="ada"):
        body = {
            "jsonrpc": "2.0",
            "id": new_id(),
            "method": "tasks/cancel",
            "params": {"id": task_id},
        }
        await self.publish(json.dumps(body).encode(), {"userId": user} if user else None)

    async def get(self, task_id, user="ada"):
        return await (await self.call("tasks/get", {"id": task_id}, None, {"userId": user})).ended()

    async def call(self, method, params, rpc_id=None, properties=None):
        rpc_id = rpc_id or new_id()
        body = {"jsonrpc": "2.0", "id": rpc_id, "method": method, "params": params}
        return await self.raw(json.dumps(body).encode(), rpc_id, properties)

    async def raw(self, payload, task_id=None, properties=None):
        key = new_id()
        exchange = self._exchanges[key] = Exchange(task_id, None)
        topics = {
            "replyTo": f"{self.base}/gateway/response/{self._gateway}/{key}",
            "a2aStatusTopic": f"{self.base}/gateway/status/{self._gateway}/{key}",
        }
        await self.publish(payload, topics | (properties or {}))
        return exchange

    async def publish(self, payload, properties=None):
        topic = f"{self.base}/agent/request/{self.agent}"
        await self.connection.deliver(topic, payload, properties)

    async def session_event(self, action, **data):
        event = {"event_type": f"session.{action}", "data": data}
        topic = f"{self.namespace.rstrip('/')}/sam/events/session/{action}"
        await self.connection.deliver(topic, json.dumps(event).encode())

    def _on_message(self, message):
        exchange = self._exchanges[message.topic.rpartition("/")[2]]
        body = json.loads(message.payload)
        exchange.properties = message.properties
        if "/gateway/status/" in message.topic:
            exchange.add_update(body["result"])
        else:
            exchange.replies.append(body)
        message.ack()
