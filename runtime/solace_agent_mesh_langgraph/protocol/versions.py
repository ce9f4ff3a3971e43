"""Reads the params of each method of A2A 1.0 and 0.3, with the SDK's types as the validators.

`METHODS`, at the end, lists them. Only HTTP loads this module, since the SDK is slow to import.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from a2a import types as v1
from a2a.compat.v0_3 import types as v03
from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import Message
from pydantic import BaseModel, ValidationError

from ..tasks import Content, PushConfig
from . import methods, sam
from .encoder import ENCODERS
from .jsonrpc import NO_EXTENDED_CARD, Json, RpcError, invalid_params, require
from .methods import Method, read_content

Proto = TypeVar("Proto", bound=Message)
Model = TypeVar("Model", bound=BaseModel)

DEFAULT_PAGE_SIZE = 50


def _without_parts(params: Json) -> Json:
    """The SDK checks a send without its parts, since protobuf would change their numbers."""
    message: Any = params.get("message")
    require(isinstance(message, dict), "message must be an object")
    return params | {"message": message | {"parts": []}}


def _callers_content(params: Json) -> Content:
    """The content of a send, without what SAM adds if the message came through its proxy."""
    parts = sam.without_timestamp(params["message"].get("parts"))
    return sam.without_preamble(read_content(parts))


def _no_extended_card(params: Json) -> Method:
    raise RpcError(NO_EXTENDED_CARD, "This agent has only its public card.")


# A2A 1.0, whose types are protobuf messages.


def _proto(params: Json, kind: type[Proto]) -> Proto:
    try:
        return ParseDict(params, kind(), ignore_unknown_fields=True, max_recursion_depth=200)
    except (ParseError, OverflowError, SystemError) as error:  # the last for a lone surrogate
        raise invalid_params(str(error)[:300].rstrip(".")) from None


def _send_v1(params: Json, *, streaming: bool) -> Method:
    asked = _proto(_without_parts(params), v1.SendMessageRequest)
    message, options = asked.message, asked.configuration
    require(message.role, "message.role must be ROLE_USER")
    pushes = options.HasField("task_push_notification_config")
    return methods.SendMessage(
        message_id=message.message_id,
        context_id=message.context_id,
        task_id=message.task_id,
        content=_callers_content(params),
        metadata=(params.get("metadata") or {}) | (params["message"].get("metadata") or {}),
        streaming=streaming,
        blocking=not options.return_immediately,
        history_length=options.history_length if options.HasField("history_length") else None,
        push_config=_push_config_v1(options.task_push_notification_config) if pushes else None,
        from_sam=sam.is_from_sam(params["message"]),
    )


def _get_v1(params: Json) -> Method:
    asked = _proto(params, v1.GetTaskRequest)
    length = asked.history_length if asked.HasField("history_length") else None
    return methods.GetTask(asked.id, length)


def _list_v1(params: Json) -> Method:
    asked = _proto(params, v1.ListTasksRequest)
    any_state = params.get("status") in (None, 0, "TASK_STATE_UNSPECIFIED")
    require(any_state or (asked.status and asked.status in v1.TaskState.values()), "unknown status")
    state = v1.TaskState.Name(asked.status).removeprefix("TASK_STATE_").lower().replace("_", "-")
    offset = asked.page_token or "0"
    require(offset.isdecimal() and len(offset) < 10, "pageToken must be a nextPageToken")
    timed = asked.HasField("status_timestamp_after")
    return methods.ListTasks(
        context_id=asked.context_id or None,
        state=None if any_state else state,
        changed_after=asked.status_timestamp_after.ToMicroseconds() / 1e6 if timed else None,
        offset=int(offset),
        page_size=asked.page_size if asked.HasField("page_size") else DEFAULT_PAGE_SIZE,
        history_length=asked.history_length,
        with_artifacts=asked.include_artifacts,
    )


def _set_push_v1(params: Json) -> Method:
    asked = _proto(params, v1.TaskPushNotificationConfig)
    return methods.SetPushConfig(asked.task_id, _push_config_v1(asked))


def _get_push_v1(params: Json) -> Method:
    asked = _proto(params, v1.GetTaskPushNotificationConfigRequest)
    return methods.GetPushConfig(asked.task_id, asked.id)


def _list_push_v1(params: Json) -> Method:
    asked = _proto(params, v1.ListTaskPushNotificationConfigsRequest)
    return methods.ListPushConfigs(asked.task_id)


def _delete_push_v1(params: Json) -> Method:
    asked = _proto(params, v1.DeleteTaskPushNotificationConfigRequest)
    return methods.DeletePushConfig(asked.task_id, asked.id)


def _push_config_v1(config: v1.TaskPushNotificationConfig) -> PushConfig:
    login = config.authentication
    return PushConfig(config.id, config.url, config.token, login.scheme, login.credentials, "1.0")


# A2A 0.3, whose types are Pydantic models.


def _model(params: Json, kind: type[Model]) -> Model:
    try:
        return kind.model_validate(params)
    except ValidationError as error:
        found = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:3])
        raise invalid_params("; ".join(found)) from None


def _send_v03(params: Json, *, streaming: bool) -> Method:
    asked = _model(_without_parts(params), v03.MessageSendParams)
    message, options = asked.message, asked.configuration or v03.MessageSendConfiguration()
    push = options.push_notification_config
    return methods.SendMessage(
        message_id=message.message_id,
        context_id=message.context_id or "",
        task_id=message.task_id or "",
        content=_callers_content(params),
        metadata=(asked.metadata or {}) | (message.metadata or {}),
        streaming=streaming,
        blocking=options.blocking is not False,
        history_length=options.history_length,
        push_config=_push_config_v03(push) if push else None,
        from_sam=sam.is_from_sam(params["message"]),
    )


def _get_v03(params: Json) -> Method:
    asked = _model(params, v03.TaskQueryParams)
    return methods.GetTask(asked.id, asked.history_length)


def _list_v03(params: Json) -> Method:
    """0.3 names the method and leaves its params open, so the params are those of 1.0."""
    if isinstance(state := params.get("status"), str):
        params = params | {"status": ENCODERS["1.0"].enum("TASK_STATE", state)}
    return _list_v1(params)


def _task_id_v03(params: Json) -> str:
    return _model(params, v03.TaskIdParams).id


def _set_push_v03(params: Json) -> Method:
    asked = _model(params, v03.TaskPushNotificationConfig)
    return methods.SetPushConfig(asked.task_id, _push_config_v03(asked.push_notification_config))


def _get_push_v03(params: Json) -> Method:
    asked = _model(params, v03.GetTaskPushNotificationConfigParams)
    return methods.GetPushConfig(asked.id, asked.push_notification_config_id or "")


def _delete_push_v03(params: Json) -> Method:
    asked = _model(params, v03.DeleteTaskPushNotificationConfigParams)
    return methods.DeletePushConfig(asked.id, asked.push_notification_config_id)


def _push_config_v03(config: v03.PushNotificationConfig) -> PushConfig:
    login = config.authentication or v03.PushNotificationAuthenticationInfo(schemes=[])
    scheme, credentials = next(iter(login.schemes), ""), login.credentials or ""
    return PushConfig(config.id or "", config.url, config.token or "", scheme, credentials, "0.3")


# The reader of each method's params, by version. The versions share no method name.
METHODS: dict[str, dict[str, Callable[[Json], Method]]] = {
    "1.0": {
        "SendMessage": partial(_send_v1, streaming=False),
        "SendStreamingMessage": partial(_send_v1, streaming=True),
        "GetTask": _get_v1,
        "ListTasks": _list_v1,
        "CancelTask": lambda p: methods.CancelTask(_proto(p, v1.CancelTaskRequest).id),
        "SubscribeToTask": lambda p: methods.Subscribe(_proto(p, v1.SubscribeToTaskRequest).id),
        "CreateTaskPushNotificationConfig": _set_push_v1,
        "GetTaskPushNotificationConfig": _get_push_v1,
        "ListTaskPushNotificationConfigs": _list_push_v1,
        "DeleteTaskPushNotificationConfig": _delete_push_v1,
        "GetExtendedAgentCard": _no_extended_card,
    },
    "0.3": {
        "message/send": partial(_send_v03, streaming=False),
        "message/stream": partial(_send_v03, streaming=True),
        "tasks/get": _get_v03,
        "tasks/list": _list_v03,
        "tasks/cancel": lambda p: methods.CancelTask(_task_id_v03(p)),
        "tasks/resubscribe": lambda p: methods.Subscribe(_task_id_v03(p)),
        "tasks/pushNotificationConfig/set": _set_push_v03,
        "tasks/pushNotificationConfig/get": _get_push_v03,
        "tasks/pushNotificationConfig/list": lambda p: methods.ListPushConfigs(_task_id_v03(p)),
        "tasks/pushNotificationConfig/delete": _delete_push_v03,
        "agent/getAuthenticatedExtendedCard": _no_extended_card,
    },
}
