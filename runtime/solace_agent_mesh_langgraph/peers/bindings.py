"""Sends messages, and gets and cancels tasks, in each version and binding of A2A over HTTP.

The SDK's own client would carry data as protobuf, which turns 42 into 42.0 and rounds a 64-bit id.
"""

import base64
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

import httpx
from a2a.client.transports.http_helpers import parse_sse_stream
from a2a.types import AgentInterface

from .. import jsontext
from ..protocol.decoder import read_reply
from ..protocol.jsonrpc import Json, write_call
from ..protocol.parts import Form

Results = AsyncGenerator[Json, None]

_METHODS = {  # in JSON-RPC 1.0 and 0.3
    "send": ("SendMessage", "message/send"),
    "stream": ("SendStreamingMessage", "message/stream"),
    "get": ("GetTask", "tasks/get"),
    "cancel": ("CancelTask", "tasks/cancel"),
}


class Binding(ABC):
    def __init__(self, http: httpx.AsyncClient, interface: AgentInterface) -> None:
        self._http, self._url, self._tenant = http, httpx.URL(interface.url), interface.tenant
        self.version: Form = "0.3" if is_old(interface) else "1.0"

    def send(self, message: Json, *, streaming: bool, blocking: bool) -> Results:
        """Gives tasks, messages and updates, as the agent writes them."""
        if self.version == "1.0":
            options: Json = {} if blocking else {"returnImmediately": True}
            message = message | {"role": "ROLE_USER"}
        else:
            options = {"blocking": blocking, "acceptedOutputModes": []}
            message = message | {"kind": "message", "role": "user"}
        params = {"message": message, "configuration": options}
        return self._call("stream" if streaming else "send", params)

    async def get(self, task_id: str) -> Json:
        return await _first(self._call("get", {"id": task_id}))

    async def cancel(self, task_id: str) -> None:
        await _first(self._call("cancel", {"id": task_id}))

    @abstractmethod
    def _call(self, verb: str, params: Json) -> Results: ...

    async def _request(self, verb: str, url: httpx.URL, body: bytes | None) -> Results:
        headers = {
            "A2A-Version": self.version,
            "Accept": "text/event-stream" if verb == "stream" else "application/json",
            **({"Content-Type": "application/json"} if body else {}),
        }
        method = "POST" if body else "GET"
        async with self._http.stream(method, url, content=body, headers=headers) as response:
            response.raise_for_status()
            if not response.headers.get("content-type", "").startswith("text/event-stream"):
                yield self._unwrap(read_reply(await response.aread()))
                return
            async for _, data in parse_sse_stream(response):
                if data:
                    yield self._unwrap(read_reply(data))

    @abstractmethod
    def _unwrap(self, body: Json) -> Json: ...


class JsonRpcBinding(Binding):
    def _call(self, verb: str, params: Json) -> Results:
        method = _METHODS[verb][self.version == "0.3"]
        params = params | ({"tenant": self._tenant} if self._tenant else {})
        return self._request(verb, self._url, write_call(str(uuid.uuid4()), method, params))

    def _unwrap(self, body: Json) -> Json:
        return dict(body["result"])


class RestBinding(Binding):
    def _call(self, verb: str, params: Json) -> Results:
        task = f"tasks/{quote(params.get('id', ''), safe='')}"
        action = {"get": task, "cancel": f"{task}:cancel"}.get(verb, f"message:{verb}")
        prefix = "v1" if self.version == "0.3" else quote(self._tenant, safe="")
        base, mark, query = self._url.raw_path.decode().partition("?")
        path = "/".join([base.rstrip("/"), *filter(None, [prefix]), action]) + mark + query
        if self.version == "0.3":
            params = _to_old_rest(params)
        body = None if verb == "get" else jsontext.encode(params)
        return self._request(verb, self._url.copy_with(raw_path=path.encode()), body)

    def _unwrap(self, body: Json) -> Json:
        return dict(_from_old_rest(body)) if self.version == "0.3" else body


BINDINGS: dict[str, type[JsonRpcBinding | RestBinding]] = {
    "JSONRPC": JsonRpcBinding,
    "HTTP+JSON": RestBinding,
}


def is_old(interface: AgentInterface) -> bool:
    return interface.protocol_version.startswith("0")


async def _first(results: Results) -> Json:
    async with aclosing(results):
        async for result in results:
            return result
    raise httpx.RemoteProtocolError("the reply is empty")


# Over HTTP+JSON, 0.3 has names of its own, and the SDK encodes a file's bytes twice.


def _to_old_rest(params: Json) -> Json:
    if "message" not in params:
        return {"name": f"tasks/{params['id']}"}
    message = {name: value for name, value in params["message"].items() if name != "kind"}
    content = [_to_old_rest_part(part) for part in message.pop("parts")]
    return params | {"message": message | {"role": "ROLE_USER", "content": content}}


def _to_old_rest_part(part: Json) -> Json:
    part = {name: value for name, value in part.items() if name != "kind"}
    match part:
        case {"data": value}:
            return part | {"data": {"data": value}}
        case {"file": {"uri": uri, **about}}:
            return {"file": about | {"fileWithUri": uri}}
        case {"file": {"bytes": encoded, **about}}:
            return {"file": about | {"fileWithBytes": base64.b64encode(encoded.encode()).decode()}}
    return part


def _from_old_rest(value: Any) -> Any:
    match value:
        case list():
            return [_from_old_rest(each) for each in value]
        case {"data": dict(holder)}:
            return value | {"data": holder.get("data", {})}
        case {"file": {"fileWithUri": uri, **about}}:
            return {"file": about | {"uri": uri}}
        case {"file": {"fileWithBytes": twice, **about}}:
            return {"file": about | {"bytes": base64.b64decode(twice).decode()}}
        case dict():
            names = {"content": "parts", "msg": "message"}
            return {
                names.get(name, name): each if name == "metadata" else _from_old_rest(each)
                for name, each in value.items()
            }
    return value
