"""Log lines, as text or JSON, that carry the ids of the task they belong to."""

import json
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime

from .. import jsontext
from ..engine.turn import ActiveTurn
from ..errors import SetupError
from ..settings.serving import ProcessSettings

log = logging.getLogger("solace_agent_mesh_langgraph.task")

_task: ContextVar[Mapping[str, object] | None] = ContextVar("log_fields", default=None)
_IDS = ("task_id", "context_id")
# An `extra=` with one of these names is renamed, even on a line that lacks the field.
_OUR_FIELDS = {"agent", *_IDS, "outcome", "duration_seconds", "exception"}
_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message", "asctime"}
# Libraries that are held at WARNING: they log each request's URL, which can hold a key.
_CHATTY = ("httpx", "httpx2", "botocore")


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        task = _task.get()
        ids = "".join(f" {name}={task[name]!a}" for name in _IDS) if task else ""
        return f"{_when(record)} {record.levelname:<7} {record.message}{ids}"


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": _when(record),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **(_task.get() or {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        for key in [key for key in vars(record) if key not in _NOT_EXTRA]:
            name = str(key)
            while name in line or name in _OUR_FIELDS:
                name = f"extra_{name}"
            line[name] = _loggable(vars(record)[key])
        return json.dumps(line)


def start_logs() -> None:
    try:
        settings = ProcessSettings.from_env()
    except SetupError:  # loading the agent reports it, with all other problems
        settings = ProcessSettings.model_construct()
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if settings.log_format == "json" else TextFormatter())
    logging.basicConfig(level=settings.log_level, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in _CHATTY:
        logging.getLogger(name).setLevel(max(logging.root.level, logging.WARNING))


@contextmanager
def log_turn(agent_name: str, turn: ActiveTurn) -> Iterator[None]:
    """Gives the turn's ids to every line that it logs, and logs how it ended."""
    request = turn.request
    fields = {"agent": agent_name, "task_id": request.task_id, "context_id": request.context_id}
    _task.set(fields)
    yield
    state, seconds = turn.outcome and turn.outcome.state, time.monotonic() - turn.received_at
    _task.set({**fields, "outcome": state or "handed-back", "duration_seconds": round(seconds, 3)})
    log.info("Task %s after %.3f s", state or "left to another replica", seconds)
    _task.set(fields)


def _loggable(value: object) -> object:
    """The value as strict JSON, or else as text. It never raises, so no line is lost."""
    with suppress(Exception):
        return jsontext.parse(json.dumps(value, default=str))
    with suppress(Exception):
        return str(value)
    return f"<{type(value).__name__}>"


def _when(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
