"""A2A 0.3."""

import base64
from typing import Any, TypeVar

from a2a.compat.v0_3 import types as a2a
from a2a.utils.errors import InvalidParamsError
from pydantic import BaseModel, ValidationError

from ..tasks import Content, File
from . import calls
from .calls import Call, Json, Webhook, make_file, require
from .dialect import Dialect
from .v1 import V1, no_extended_card, read_listing

Model = TypeVar("Model", bound=BaseModel)

# A data part takes only an object. The SDK marks any other value so, and unwraps it again.
_WRAPPED = "data_part_compat"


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
            "tasks/cancel": lambda params: calls.Cancel(_task_id(params)),
            "tasks/resubscribe": lambda params: calls.Subscribe(_task_id(params)),
            "tasks/pushNotificationConfig/set": _set_webhook,
            "tasks/pushNotificationConfig/get": _get_webhook,
            "tasks/pushNotificationConfig/list": lambda p: calls.ListWebhooks(_task_id(p)),
            "tasks/pushNotificationConfig/delete": _delete_webhook,
            "agent/getAuthenticatedExtendedCard": no_extended_card,
        }

    def text_part(self, text: str) -> Json:
        return {"kind": "text", "text": text}

    def data_part(self, value: Any) -> Json:
        if isinstance(value, dict):
            return {"kind": "data", "data": value}
        return {"kind": "data", "data": {"value": value}, "metadata": {_WRAPPED: True}}

    def file_part(self, file: File) -> Json:
        about = {"name": file.name, "mimeType": file.mime_type}
        if file.content is None:
            return {"kind": "file", "file": about | {"uri": file.uri}}
        return {"kind": "file", "file": about | {"bytes": base64.b64encode(file.content).decode()}}

    def enum(self, prefix: str, name: str) -> str:
        return name

    def kind(self, name: str, **more: Any) -> Json:
        return {"kind": name, **more}

    def event(self, name: str, value: Json) -> Json:
        return value

    def webhook(self, task_id: str, webhook: Webhook) -> Json:
        written: Json = {"id": webhook.id, "url": webhook.url}
        if webhook.token:
            written["token"] = webhook.token
        if webhook.scheme:
            written["authentication"] = {"schemes": [webhook.scheme]}
        return {"taskId": task_id, "pushNotificationConfig": written}

    def webhooks(self, written: list[Json]) -> Any:
        return written


def _send(params: Json, *, streaming: bool) -> Call:
    asked = _parse(params, a2a.MessageSendParams)
    message, options = asked.message, asked.configuration or a2a.MessageSendConfiguration()
    require(message.parts, "message.parts needs at least one part")
    push = options.push_notification_config
    return calls.Send(
        message_id=message.message_id,
        context_id=message.context_id or "",
        task_id=message.task_id or "",
        content=_content(message),
        metadata=(asked.metadata or {}) | (message.metadata or {}),
        streaming=streaming,
        blocking=options.blocking is not False,
        history_length=options.history_length,
        webhook=_webhook(push) if push else None,
    )


def _content(message: a2a.Message) -> Content:
    texts, data, files = [], [], []
    for index, part in enumerate(each.root for each in message.parts):
        if isinstance(part, a2a.TextPart):
            texts.append(part.text)
        elif isinstance(part, a2a.DataPart):
            wrapped = (part.metadata or {}).get(_WRAPPED) and "value" in part.data
            data.append(part.data["value"] if wrapped else part.data)
        else:
            file = part.file
            source = file.uri if isinstance(file, a2a.FileWithUri) else _decode(file.bytes, index)
            files.append(make_file(file.name, file.mime_type, source))
    return Content("\n".join(filter(None, texts)), data, files)


def _decode(encoded: str, index: int) -> bytes:
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        problem = f"Invalid params: parts[{index}].file.bytes is not base64."
        raise InvalidParamsError(problem) from None


def _get(params: Json) -> Call:
    asked = _parse(params, a2a.TaskQueryParams)
    return calls.Get(asked.id, asked.history_length)


def _list(params: Json) -> Call:
    """0.3 names the method and leaves its parameters open, so they are those of 1.0."""
    if isinstance(state := params.get("status"), str):
        params = params | {"status": V1().enum("TASK_STATE", state)}
    return read_listing(params)


def _task_id(params: Json) -> str:
    return _parse(params, a2a.TaskIdParams).id


def _set_webhook(params: Json) -> Call:
    asked = _parse(params, a2a.TaskPushNotificationConfig)
    return calls.SetWebhook(asked.task_id, _webhook(asked.push_notification_config))


def _get_webhook(params: Json) -> Call:
    asked = _parse(params, a2a.GetTaskPushNotificationConfigParams)
    return calls.GetWebhook(asked.id, asked.push_notification_config_id or "")


def _delete_webhook(params: Json) -> Call:
    asked = _parse(params, a2a.DeleteTaskPushNotificationConfigParams)
    return calls.DeleteWebhook(asked.id, asked.push_notification_config_id)


def _webhook(config: a2a.PushNotificationConfig) -> Webhook:
    login = config.authentication or a2a.PushNotificationAuthenticationInfo(schemes=[])
    scheme, credentials = next(iter(login.schemes), ""), login.credentials or ""
    return Webhook(
        config.id or "", config.url, config.token or "", scheme, credentials, V03.version
    )


def _parse(params: Json, model: type[Model]) -> Model:
    try:
        return model.model_validate(params)
    except ValidationError as error:
        found = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:3])
        raise InvalidParamsError(f"Invalid params: {'; '.join(found)}.") from None
