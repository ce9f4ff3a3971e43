"""The JSON-RPC envelope."""

import re
from dataclasses import dataclass
from typing import Any

from .. import jsontext
from ..tasks import MAX_ID_LENGTH

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
TASK_NOT_FOUND = -32001
TASK_NOT_CANCELABLE = -32002

_ID = re.compile(rb'"id"\s*:\s*"([\w.:-]{1,256})"')

Id = str | int | None


class RpcError(Exception):
    def __init__(self, code: int, message: str, rpc_id: Id = None) -> None:
        super().__init__(message)
        self.code, self.rpc_id = code, rpc_id

    def encode(self) -> bytes:
        error = {"code": self.code, "message": str(self)}
        return jsontext.encode({"jsonrpc": "2.0", "id": self.rpc_id, "error": error})


@dataclass(frozen=True)
class Call:
    id: Id
    method: str
    params: dict[str, Any]

    def invalid(self, reason: str) -> RpcError:
        return RpcError(INVALID_PARAMS, f"Invalid params: {reason}.", self.id)


def read_call(payload: bytes, max_bytes: int) -> Call | None:
    """None for a response: answering one could set two agents answering each other for ever."""
    if len(payload) > max_bytes:
        reason = f"The request is larger than {max_bytes} bytes (SAM_MAX_REQUEST_BYTES)."
        raise RpcError(INVALID_REQUEST, reason, _likely_id(payload))
    try:
        body = jsontext.parse(payload)
    except jsontext.TooDeep as error:
        raise RpcError(INVALID_REQUEST, f"The request's {error}.", _likely_id(payload)) from None
    except ValueError as error:
        raise RpcError(PARSE_ERROR, f"The request is not JSON: {error}.") from None
    if not isinstance(body, dict):
        raise RpcError(INVALID_REQUEST, "The request must be a JSON object.")
    if "method" not in body and ("result" in body or "error" in body):
        return None
    rpc_id, method, params = body.get("id"), body.get("method"), body.get("params", {})
    if rpc_id is not None and not is_id(rpc_id):
        reason = f"The id must be an integer or 1 to {MAX_ID_LENGTH} characters."
        raise RpcError(INVALID_REQUEST, reason)
    if body.get("jsonrpc") != "2.0" or not isinstance(method, str):
        raise RpcError(INVALID_REQUEST, 'The request needs "jsonrpc": "2.0" and a method.', rpc_id)
    if not isinstance(params, dict):
        raise RpcError(INVALID_PARAMS, "Invalid params: they must be an object.", rpc_id)
    return Call(rpc_id, method, params)


def response(rpc_id: Id, result: dict[str, Any]) -> bytes:
    return jsontext.encode({"jsonrpc": "2.0", "id": rpc_id, "result": result})


def is_id(value: Any) -> bool:
    return type(value) in (str, int) and 0 < len(str(value)) <= MAX_ID_LENGTH


def _likely_id(payload: bytes) -> str | None:
    found = _ID.search(payload, 0, 1024)
    return found[1].decode() if found else None
