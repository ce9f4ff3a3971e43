"""The JSON-RPC envelope, and A2A's error codes."""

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
PUSH_NOT_SUPPORTED = -32003
UNSUPPORTED_OPERATION = -32004
CONTENT_TYPE_NOT_SUPPORTED = -32005
NO_EXTENDED_CARD = -32007
VERSION_NOT_SUPPORTED = -32009

_ID = re.compile(rb'"id"\s*:\s*"([\w.:-]{1,256})"')

Json = dict[str, Any]
RpcId = str | int | float | None


class RpcError(Exception):
    """`rpc_id` is set only by `read_call`. Once a call is read, its handler knows the id."""

    def __init__(self, code: int, message: str, rpc_id: RpcId = None) -> None:
        super().__init__(message)
        self.code, self.rpc_id = code, rpc_id


class NotARequest(RpcError):
    """The message is a response. On the mesh it gets no refusal, which could go back and forth."""


@dataclass(frozen=True)
class RpcCall:
    id: RpcId
    method: str
    params: Json


def read_call(payload: bytes, max_bytes: int) -> RpcCall:
    if len(payload) > max_bytes:
        raise too_large(max_bytes, _likely_id(payload))
    try:
        body = jsontext.parse(payload, max(jsontext.MAX_VALUES, max_bytes // 10))
    except jsontext.BeyondLimit as error:
        raise RpcError(INVALID_REQUEST, f"The request's {error}.", _likely_id(payload)) from None
    except ValueError as error:
        raise RpcError(PARSE_ERROR, f"The request is not JSON: {error}.") from None
    if not isinstance(body, dict):
        raise RpcError(INVALID_REQUEST, "The request must be one JSON object.")
    rpc_id, method, params = body.get("id"), body.get("method"), body.get("params", {})
    is_response = "method" not in body and ("result" in body or "error" in body)
    refusal = NotARequest if is_response else RpcError
    if type(rpc_id) not in (str, int, float, type(None)):
        raise refusal(INVALID_REQUEST, "The request's id must be a string or a number.")
    if body.get("jsonrpc") != "2.0" or not isinstance(method, str):
        raise refusal(INVALID_REQUEST, 'The request needs "jsonrpc": "2.0" and a method.', rpc_id)
    if not isinstance(params, dict):
        raise RpcError(INVALID_PARAMS, "Invalid params: they must be an object.", rpc_id)
    return RpcCall(rpc_id, method, params)


def write_call(rpc_id: RpcId, method: str, params: Json) -> bytes:
    return _write(rpc_id, method=method, params=params)


def write_result(rpc_id: RpcId, result: Any) -> bytes:
    return _write(rpc_id, result=result)


def write_error(rpc_id: RpcId, error: RpcError, **more: Any) -> bytes:
    return _write(rpc_id, error={"code": error.code, "message": str(error), **more})


def too_large(max_bytes: int, rpc_id: RpcId = None) -> RpcError:
    reason = f"The request is larger than {max_bytes} bytes (SAM_MAX_REQUEST_BYTES)."
    return RpcError(INVALID_REQUEST, reason, rpc_id)


def invalid_params(problem: str) -> RpcError:
    return RpcError(INVALID_PARAMS, f"Invalid params: {problem}.")


def require(condition: object, problem: str) -> None:
    if not condition:
        raise invalid_params(problem)


def is_id(value: Any) -> bool:
    """Whether the value can name a task, a context or a message."""
    return type(value) in (str, int) and 0 < len(str(value)) <= MAX_ID_LENGTH


def _write(rpc_id: RpcId, **fields: Any) -> bytes:
    return jsontext.encode({"jsonrpc": "2.0", "id": rpc_id, **fields})


def _likely_id(payload: bytes) -> str | None:
    found = _ID.search(payload, 0, 1024)
    return found[1].decode() if found else None
