"""Reads what another agent sends back: tasks, messages and updates, in any version of A2A.

`RemoteTask` gathers them. `RemoteTask.answer` then finds the answer wherever the common servers
put it. SAM's agents put it in one known place, which mesh/client.py reads for itself.
"""

from itertools import dropwhile, pairwise, takewhile
from typing import Any

from ..jsontext import dump, parse
from ..tasks import Content
from .jsonrpc import Json
from .parts import read_parts

_QUESTIONS = ("input-required", "auth-required")
_SETTLED = ("completed", "failed", "canceled", "rejected", *_QUESTIONS)
_EVENTS = ("task", "message", "statusUpdate", "artifactUpdate")  # under which 1.0 wraps an event
_PART_FIELDS = {"text", "data", "file", "raw", "url"}


class Refused(Exception):
    """The agent answered with an error. The exception's text is the error's message."""


def read_reply(text: str | bytes) -> Json:
    """Gives the body of a reply. Raises `Refused` or `ValueError`."""
    match parse(text):
        case {"error": error} if error:
            raise Refused(error.get("message", error) if isinstance(error, dict) else error)
        case dict(body):
            return body
    raise ValueError("it is not an object")


class RemoteTask:
    """The other agent's task, as far as the agent has told us."""

    def __init__(self) -> None:
        self.id = self.context_id = self.state = ""  # the state as 0.3 spells it
        self.parts: list[Any] = []  # of the latest status's message
        self.artifacts: dict[str, list[Any]] = {}  # their parts, by id
        self._said_at_work: list[Json] = []  # the messages of earlier statuses

    @property
    def settled(self) -> bool:
        """Whether the task has ended, or waits for us."""
        return self.state in _SETTLED

    @property
    def progress(self) -> str:
        return _content(self.parts).text

    def update(self, event: Json) -> bool:
        """Takes a task, a message or an update. Gives True for a status update."""
        event = next((event[name] for name in _EVENTS if name in event), event)
        if not isinstance(event, dict) or not isinstance(status := event.get("status") or {}, dict):
            raise ValueError("it is not a task, a message or an update")
        self.id = str(event.get("id") or event.get("taskId") or self.id)
        self.context_id = str(event.get("contextId") or self.context_id)
        if artifact := event.get("artifact"):
            parts = self.artifacts.setdefault(_id_of(artifact, ""), [])
            parts[len(parts) if event.get("append") else 0 :] = _parts(artifact)
        elif "parts" in event:
            self.state, self.parts = "completed", _parts(event)
        elif status:
            self.state, self.parts = _state(status), _parts(status.get("message"))
            if "id" in event or "artifacts" in event:
                self._take_task(event)
                return False
            if status.get("message") and not self.settled:
                self._said_at_work.append(status["message"])
            return True
        return False

    def _take_task(self, task: Json) -> None:
        if artifacts := listed(task, "artifacts"):
            self.artifacts = {
                _id_of(each, str(number)): _parts(each) for number, each in enumerate(artifacts)
            }
        # A caller that polls finds the earlier statuses in the history, after its own message.
        history = list(takewhile(_is_the_agents, reversed(listed(task, "history"))))
        if self.settled and len(history) > len(self._said_at_work):
            self._said_at_work = history[::-1]

    def answer(self) -> Content:
        """The result, the question or the reason for a failure, whichever the state calls for."""
        said = _content(self.parts, "\n")
        made = [_content(parts) for parts in self.artifacts.values()]
        result = "\n\n".join(filter(None, (each.text for each in made)))
        text = said.text
        if self.state == "completed" and not (text := result or text):
            made.append(_answer_in(self._said_at_work))
            text = made[-1].text
        data = [value for each in made for value in each.data]
        files = [file for each in made for file in each.files]
        asked = said.data + [_with_integers(call) for call in self.open_calls()]
        data += [value for value in asked if value not in data]
        files += [file for file in said.files if file not in files]
        if self.state in _QUESTIONS and not text:
            earlier = result or _as_text(data) or _answer_in(self._said_at_work).text
            text = _as_text(asked) or earlier
        return Content(text, data, files)

    def open_calls(self) -> list[Json]:
        """An agent of Google's ADK asks by a tool call, with an `id`, a `name` and `args`."""
        return [
            part["data"]
            for part in _readable(self.parts if self.state in _QUESTIONS else [])
            if _mark(part, "adk_is_long_running") and "id" in part.get("data", ())
        ]


def listed(holder: Any, key: str) -> list[Any]:
    """The list under `key`. Empty if the other agent has written anything else there."""
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if isinstance(value, list) else []


def _parts(holder: Any) -> list[Any]:
    parts = (holder.get("parts") or []) if isinstance(holder, dict) else []
    if not isinstance(parts, list):
        raise ValueError("parts must be a list")
    return parts


def _id_of(artifact: Any, default: str) -> str:
    return str(artifact.get("artifactId", default)) if isinstance(artifact, dict) else default


def _is_the_agents(message: Any) -> bool:
    return isinstance(message, dict) and "agent" in str(message.get("role")).lower()


def _state(status: Json) -> str:
    name = str(status.get("state")).lower().removeprefix("task_state_").replace("_", "-")
    return "canceled" if name == "cancelled" else name


def _readable(parts: list[Json]) -> list[Json]:
    """Leaves out empty parts, and the null fields that some servers write."""
    cleaned = (
        {name: value for name, value in part.items() if value is not None or len(part) == 1}
        for part in parts
    )
    return [part for part in cleaned if part.keys() & _PART_FIELDS]


def _mark(part: Json, name: str) -> Any:
    return (part.get("metadata") or {}).get(name)


def _content(parts: list[Json], between: str = "") -> Content:
    """Joins texts as pieces of a stream, and leaves out the thoughts and tool calls of ADK."""
    shown = [p for p in _readable(parts) if not (_mark(p, "adk_thought") or _mark(p, "adk_type"))]
    content = read_parts(shown, between)
    return Content(content.text, [_with_integers(value) for value in content.data], content.files)


def _answer_in(messages: list[Json]) -> Content:
    """Finds the answer in the statuses of a task that ended with none, whole or in pieces."""
    said = [_content(_parts(message)) for message in messages]
    texts = [each.text for each in said if each.text]
    pieces = list(dropwhile(lambda text: text.endswith(("...", "\u2026")), texts[:-1])) + texts[-1:]
    grows = all(len(b) > len(a) and b.startswith(a) for a, b in pairwise(pieces))
    are_pieces = (
        any(text != text.strip() for text in pieces)  # cut between words
        or (len(pieces) > 2 and not any(" " in text for text in pieces))  # or within them
        or len({message.get("messageId") for message in messages}) == 1
    )
    text = "".join(pieces if are_pieces and not grows else pieces[-1:])
    return Content(text, said[-1].data if said else [], [f for each in said for f in each.files])


def _as_text(data: list[Any]) -> str:
    return "\n\n".join(dump(value, indent=2) for value in data)


def _with_integers(value: Any) -> Any:
    """Turns 42.0 back into 42, as protobuf wrote it. Data with an integer is not protobuf's."""
    return value if _has_integer(value) else _whole(value)


def _has_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_integer, value.values() if isinstance(value, dict) else value))
    return type(value) is int


def _whole(value: Any) -> Any:
    match value:
        case dict():
            return {name: _whole(each) for name, each in value.items()}
        case list():
            return [_whole(each) for each in value]
        case float() if value.is_integer() and abs(value) <= 2**53:
            return int(value)
    return value
