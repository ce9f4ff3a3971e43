"""Our message to an agent that is called by URL, and its task, in any version of A2A."""

from itertools import dropwhile, pairwise, takewhile
from typing import Any

from ..jsontext import dump
from ..protocol.jsonrpc import Json
from ..protocol.parts import Form, read_parts, write_parts
from ..tasks import Content
from . import adk
from .call import PeerCall, Reply

_QUESTIONS = ("input-required", "auth-required")
_SETTLED = ("completed", "failed", "canceled", "rejected", *_QUESTIONS)
_EVENTS = ("task", "message", "statusUpdate", "artifactUpdate")  # under which 1.0 wraps them
_PART_FIELDS = {"text", "data", "file", "raw", "url"}


def message_of(call: PeerCall, form: Form) -> Json:
    asked = call.answering
    responses = asked and adk.responses(asked, call.content, form)
    message = {
        "messageId": call.message_id,
        "contextId": call.context_id,
        "taskId": asked and asked.task_id,
        "parts": responses or write_parts(call.content, form),
        "metadata": {"callDepth": call.depth, **call.intent, **call.budget},
    }
    return {name: value for name, value in message.items() if value}


class RemoteTask:
    """The other agent's task, as far as it has told us."""

    def __init__(self) -> None:
        self.id = self._context_id = self._state = ""
        self._message: Json = {}  # of the status
        self._artifacts: dict[str, list[Json]] = {}  # their parts, by id
        self._said_at_work: list[Json] = []  # the messages of earlier statuses
        self._pause = 0.02

    @property
    def settled(self) -> bool:
        return self._state in _SETTLED

    @property
    def progress(self) -> str:
        return _content(_parts(self._message)).text

    def next_pause(self) -> float:
        self._pause = min(self._pause * 1.5, 2)
        return self._pause

    def update(self, event: Json) -> bool:
        """Takes a task, a message or an update. True for a change of status."""
        event = next((event[name] for name in _EVENTS if name in event), event)
        self.id = str(event.get("id") or event.get("taskId") or self.id)
        self._context_id = str(event.get("contextId") or self._context_id)
        if artifact := event.get("artifact"):
            parts = self._artifacts.setdefault(artifact.get("artifactId", ""), [])
            parts[len(parts) if event.get("append") else 0 :] = _parts(artifact)
        elif "parts" in event:
            self._state, self._message = "completed", event
        elif status := event.get("status"):
            self._state, self._message = _state(status), status.get("message") or {}
            if "id" in event:
                self._take_task(event)
            elif self._message and not self.settled:
                self._said_at_work.append(self._message)
            return "id" not in event
        return False

    def reply(self, agent: str) -> Reply:
        said = _content(_parts(self._message), "\n")
        # An artifact's parts are pieces of a stream.
        made = [_content(parts) for parts in self._artifacts.values()]
        result = "\n\n".join(filter(None, (each.text for each in made)))
        calls = adk.open_calls(_parts(self._message)) if self._state in _QUESTIONS else []
        text = said.text
        if self._state == "completed" and not (text := result or text):
            made.append(_answer_in(self._said_at_work))
            text = made[-1].text
        data = [value for each in made for value in each.data]
        files = [file for each in made for file in each.files]
        asked = said.data + [_with_integers(call) for call in calls]
        data += [value for value in asked if value not in data]
        files += [file for file in said.files if file not in files]
        if self._state in _QUESTIONS and not text:
            earlier = result or _as_text(data) or _answer_in(self._said_at_work).text
            text = _as_text(asked) or earlier
        ids = self.id or None, self._context_id or None, [str(call["id"]) for call in calls]
        return Reply(agent, self._state, text, data, files, *ids)

    def _take_task(self, task: Json) -> None:
        if artifacts := task.get("artifacts"):
            self._artifacts = {
                each.get("artifactId", str(number)): _parts(each)
                for number, each in enumerate(artifacts)
            }
        # For a caller who polls, earlier statuses are in the history, after its own message.
        newest_first = reversed(task.get("history") or [])
        history = list(takewhile(lambda each: "agent" in each["role"].lower(), newest_first))
        if self.settled and len(history) > len(self._said_at_work):
            self._said_at_work = history[::-1]


def _state(status: Json) -> str:
    name = str(status.get("state")).lower().removeprefix("task_state_").replace("_", "-")
    return "canceled" if name == "cancelled" else name


def _parts(holder: Json) -> list[Json]:
    """Without empty ones, and without the null fields that some servers write."""
    parts = (
        {name: value for name, value in part.items() if value is not None or len(part) == 1}
        for part in holder.get("parts") or []
    )
    return [part for part in parts if part.keys() & _PART_FIELDS]


def _content(parts: list[Json], between: str = "") -> Content:
    content = read_parts([part for part in parts if not adk.is_inner_work(part)], between)
    return Content(content.text, [_with_integers(value) for value in content.data], content.files)


def _answer_in(messages: list[Json]) -> Content:
    """What an agent that ends with no answer has said in its statuses, whole or in pieces."""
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
    """An agent built on protobuf writes 42 as 42.0. Data with an integer comes from no such one."""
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
