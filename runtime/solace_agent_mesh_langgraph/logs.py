"""Log lines, as text or JSON, that carry the ids of the task they belong to."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from .engine.turn import ActiveTurn
from .settings.service import ProcessSettings

log = logging.getLogger(f"{__package__}.task")

_ids: ContextVar[dict[str, str] | None] = ContextVar("log_ids", default=None)
# These log each request's URL at INFO, and a URL can hold a key.
_CHATTY = ("httpx", "httpx2", "botocore")


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        ids = "".join(f" {name}={value!a}" for name, value in (_ids.get() or {}).items())
        return f"{_when(record)} {record.levelname:<7} {record.message}{ids}"


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": _when(record),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **(_ids.get() or {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure_logs(settings: ProcessSettings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if settings.log_format == "json" else TextFormatter())
    logging.basicConfig(level=settings.log_level, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in _CHATTY:
        logging.getLogger(name).setLevel(max(logging.root.level, logging.WARNING))


@contextmanager
def log_turn(turn: ActiveTurn) -> Iterator[None]:
    _ids.set({"task_id": turn.request.task_id, "context_id": turn.request.context_id})
    yield
    ending = turn.outcome.state if turn.outcome else "left to another replica"
    log.info("Task %s after %.3f s", ending, time.monotonic() - turn.received_at)


def _when(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
