"""A2A 1.0."""

from typing import Any, TypeVar

from a2a import types as a2a
from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import Message

from ..tasks import PushConfig
from . import methods, sam
from .dialect import Dialect
from .jsonrpc import NO_EXTENDED_CARD, Json, RpcError, invalid_params, require
from .methods import Method, read_words, without_parts

Proto = TypeVar("Proto", bound=Message)


class V1(Dialect):
    version = "1.0"
    subscribes_ahead = True

    def __init__(self) -> None:
        self.nothing = {}
        self.methods = {
            "SendMessage": lambda params: _send(params, streaming=False),
            "SendStreamingMessage": lambda params: _send(params, streaming=True),
            "GetTask": _get,
            "ListTasks": read_listing,
            "CancelTask": lambda params: methods.CancelTask(
                _parse(params, a2a.CancelTaskRequest()).id
            ),
            "SubscribeToTask": _subscribe,
            "CreateTaskPushNotificationConfig": _set_webhook,
            "GetTaskPushNotificationConfig": _get_webhook,
            "ListTaskPushNotificationConfigs": _list_webhooks,
            "DeleteTaskPushNotificationConfig": _delete_webhook,
            "GetExtendedAgentCard": no_extended_card,
        }

    def enum(self, prefix: str, name: str) -> str:
        return f"{prefix}_{name.upper().replace('-', '_')}"

    def kind(self, name: str, **more: Any) -> Json:
        return {}

    def event(self, name: str, value: Json) -> Json:
        return {name: value}

    def webhook(self, task_id: str, webhook: PushConfig) -> Json:
        written: Json = {"taskId": task_id, "id": webhook.id, "url": webhook.url}
        if webhook.token:
            written["token"] = webhook.token
        if webhook.scheme:
            written["authentication"] = {"scheme": webhook.scheme}
        return written

    def webhooks(self, written: list[Json]) -> Any:
        return {"configs": written, "nextPageToken": ""}


def read_listing(params: Json) -> Method:
    asked = _parse(params, a2a.ListTasksRequest())
    any_state = params.get("status") in (None, 0, "TASK_STATE_UNSPECIFIED")
    require(
        any_state or (asked.status and asked.status in a2a.TaskState.values()), "unknown status"
    )
    state = a2a.TaskState.Name(asked.status).removeprefix("TASK_STATE_").lower().replace("_", "-")
    offset = asked.page_token or "0"
    require(offset.isdecimal() and len(offset) < 10, "pageToken must be a nextPageToken")
    timed = asked.HasField("status_timestamp_after")
    return methods.ListTasks(
        context_id=asked.context_id or None,
        state=None if any_state else state,
        changed_after=asked.status_timestamp_after.ToMicroseconds() / 1e6 if timed else None,
        offset=int(offset),
        page_size=asked.page_size if asked.HasField("page_size") else 50,
        history_length=asked.history_length,
        with_artifacts=asked.include_artifacts,
    )


def no_extended_card(params: Json) -> Method:
    raise RpcError(NO_EXTENDED_CARD, "This agent has only its public card.")


def _send(params: Json, *, streaming: bool) -> Method:
    envelope, parts = without_parts(params)
    asked = _parse(envelope, a2a.SendMessageRequest())
    message, options = asked.message, asked.configuration
    require(message.role, "message.role must be ROLE_USER")
    hooked = options.HasField("task_push_notification_config")
    return methods.SendMessage(
        message_id=message.message_id,
        context_id=message.context_id,
        task_id=message.task_id,
        content=read_words(parts),
        metadata=(params.get("metadata") or {}) | (params["message"].get("metadata") or {}),
        streaming=streaming,
        blocking=not options.return_immediately,
        history_length=options.history_length if options.HasField("history_length") else None,
        webhook=_webhook(options.task_push_notification_config) if hooked else None,
        from_sam=sam.is_from_sam(params["message"]),
    )


def _get(params: Json) -> Method:
    asked = _parse(params, a2a.GetTaskRequest())
    return methods.GetTask(
        asked.id, asked.history_length if asked.HasField("history_length") else None
    )


def _subscribe(params: Json) -> Method:
    return methods.SubscribeToTask(_parse(params, a2a.SubscribeToTaskRequest()).id)


def _set_webhook(params: Json) -> Method:
    config = _parse(params, a2a.TaskPushNotificationConfig())
    return methods.SetWebhook(config.task_id, _webhook(config))


def _get_webhook(params: Json) -> Method:
    asked = _parse(params, a2a.GetTaskPushNotificationConfigRequest())
    return methods.GetWebhook(asked.task_id, asked.id)


def _list_webhooks(params: Json) -> Method:
    return methods.ListWebhooks(
        _parse(params, a2a.ListTaskPushNotificationConfigsRequest()).task_id
    )


def _delete_webhook(params: Json) -> Method:
    asked = _parse(params, a2a.DeleteTaskPushNotificationConfigRequest())
    return methods.DeleteWebhook(asked.task_id, asked.id)


def _webhook(config: a2a.TaskPushNotificationConfig) -> PushConfig:
    login = config.authentication
    return PushConfig(
        config.id, config.url, config.token, login.scheme, login.credentials, V1.version
    )


def _parse(params: Json, message: Proto) -> Proto:
    try:
        return ParseDict(params, message, ignore_unknown_fields=True, max_recursion_depth=200)
    except (ParseError, OverflowError, SystemError) as error:  # the last for a lone surrogate
        raise invalid_params(str(error)[:300].rstrip(".")) from None
