"""A2A 0.3."""

from typing import Any, TypeVar

from a2a.compat.v0_3 import types as a2a
from pydantic import BaseModel, ValidationError

from ..tasks import PushConfig
from . import methods, sam
from .dialect import Dialect
from .jsonrpc import Json, invalid_params
from .methods import Method, read_words, without_parts
from .v1 import V1, no_extended_card, read_listing

Model = TypeVar("Model", bound=BaseModel)


class V03(Dialect):
    version = "0.3"
    nothing = None
    subscribes_ahead = False

    def __init__(self) -> None:
        self.methods = {
            "message/send": lambda params: _send(params, streaming=False),
            "message/stream": lambda params: _send(params, streaming=True),
            "tasks/get": _get,
            "tasks/list": _list,
            "tasks/cancel": lambda params: methods.CancelTask(_task_id(params)),
            "tasks/resubscribe": lambda params: methods.SubscribeToTask(_task_id(params)),
            "tasks/pushNotificationConfig/set": _set_webhook,
            "tasks/pushNotificationConfig/get": _get_webhook,
            "tasks/pushNotificationConfig/list": lambda p: methods.ListWebhooks(_task_id(p)),
            "tasks/pushNotificationConfig/delete": _delete_webhook,
            "agent/getAuthenticatedExtendedCard": no_extended_card,
        }

    def enum(self, prefix: str, name: str) -> str:
        return name

    def kind(self, name: str, **more: Any) -> Json:
        return {"kind": name, **more}

    def event(self, name: str, value: Json) -> Json:
        return value

    def webhook(self, task_id: str, webhook: PushConfig) -> Json:
        written: Json = {"id": webhook.id, "url": webhook.url}
        if webhook.token:
            written["token"] = webhook.token
        if webhook.scheme:
            written["authentication"] = {"schemes": [webhook.scheme]}
        return {"taskId": task_id, "pushNotificationConfig": written}

    def webhooks(self, written: list[Json]) -> Any:
        return written


def _send(params: Json, *, streaming: bool) -> Method:
    envelope, parts = without_parts(params)
    asked = _parse(envelope, a2a.MessageSendParams)
    message, options = asked.message, asked.configuration or a2a.MessageSendConfiguration()
    push = options.push_notification_config
    return methods.SendMessage(
        message_id=message.message_id,
        context_id=message.context_id or "",
        task_id=message.task_id or "",
        content=read_words(parts),
        metadata=(asked.metadata or {}) | (message.metadata or {}),
        streaming=streaming,
        blocking=options.blocking is not False,
        history_length=options.history_length,
        webhook=_webhook(push) if push else None,
        from_sam=sam.is_from_sam(params["message"]),
    )


def _get(params: Json) -> Method:
    asked = _parse(params, a2a.TaskQueryParams)
    return methods.GetTask(asked.id, asked.history_length)


def _list(params: Json) -> Method:
    """0.3 names the method and leaves its parameters open, so they are those of 1.0."""
    if isinstance(state := params.get("status"), str):
        params = params | {"status": V1().enum("TASK_STATE", state)}
    return read_listing(params)


def _task_id(params: Json) -> str:
    return _parse(params, a2a.TaskIdParams).id


def _set_webhook(params: Json) -> Method:
    asked = _parse(params, a2a.TaskPushNotificationConfig)
    return methods.SetWebhook(asked.task_id, _webhook(asked.push_notification_config))


def _get_webhook(params: Json) -> Method:
    asked = _parse(params, a2a.GetTaskPushNotificationConfigParams)
    return methods.GetWebhook(asked.id, asked.push_notification_config_id or "")


def _delete_webhook(params: Json) -> Method:
    asked = _parse(params, a2a.DeleteTaskPushNotificationConfigParams)
    return methods.DeleteWebhook(asked.id, asked.push_notification_config_id)


def _webhook(config: a2a.PushNotificationConfig) -> PushConfig:
    login = config.authentication or a2a.PushNotificationAuthenticationInfo(schemes=[])
    scheme, credentials = next(iter(login.schemes), ""), login.credentials or ""
    return PushConfig(
        config.id or "", config.url, config.token or "", scheme, credentials, V03.version
    )


def _parse(params: Json, model: type[Model]) -> Model:
    try:
        return model.model_validate(params)
    except ValidationError as error:
        found = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:3])
        raise invalid_params("; ".join(found)) from None
