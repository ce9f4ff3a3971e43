"""The kinds of question that a paused graph asks, and what counts as an answer to each.

Every kind has the same five members. `text` is the question, and `hint` says how to reply.
`choices` are the answers that a form shows as buttons, and `takes_more` says whether the form also
needs a text field. `read` turns a reply into the value that the graph expects, or into `UNCLEAR`.
"""

import re
from dataclasses import dataclass
from typing import Any

from ...jsontext import json_block, json_or_text
from .consent import consent, is_bare_no

UNCLEAR: Any = object()
MAX_REVIEWED = 16_000  # characters of each value that a breakpoint shows
_TEXT_KEYS = ("question", "message", "prompt", "text", "description")
# A question that asks for "true" was written for LangGraph Studio, which reads answers as JSON.
_ASKS_FOR_TRUE = re.compile(r"""['"`]true['"`]""")
_JSON_TYPES: dict[str, list[type]] = {
    "array": [list],
    "boolean": [bool],
    "integer": [int],
    "number": [int, float],
    "string": [str],
}


@dataclass(frozen=True)
class OpenQuestion:
    """`interrupt(value)`: the graph gets the answer as it was given, or as its schema's type."""

    value: Any
    schema: dict[str, Any]
    takes_more = False

    @property
    def choices(self) -> list[str]:
        if self.schema.get("type") == "boolean":
            return ["yes", "no"]
        return [str(choice) for choice in self.schema.get("enum", ())]

    @property
    def text(self) -> str:
        if isinstance(self.value, str):
            return self.value
        rest, lead = self.value, "The agent needs your input."
        if isinstance(rest, dict) and (
            key := next((k for k in _TEXT_KEYS if isinstance(rest.get(k), str)), None)
        ):
            lead, rest = rest[key], {k: v for k, v in rest.items() if k != key}
        return lead if rest in (None, {}) else f"{lead}\n\n{json_block(rest)}"

    @property
    def hint(self) -> str:
        if self.choices:
            return "Reply " + " or ".join(f'"{choice}"' for choice in self.choices) + "."
        if fields := self.schema.get("properties"):
            return f"Reply with a JSON object that has: {', '.join(fields)}."
        return ""

    def read(self, answer: Any) -> Any:
        if self.schema.get("type") == "boolean":
            agreed = consent(answer) if isinstance(answer, str) else answer
            return agreed if isinstance(agreed, bool) else UNCLEAR
        if not isinstance(answer, str):
            return UNCLEAR if answer is None else answer
        if "enum" in self.schema:
            named = {str(choice).casefold(): choice for choice in self.schema["enum"]}
            return named.get(answer.strip().casefold(), UNCLEAR)
        if self.schema and self.schema.get("type") != "string" and answer.strip():
            return json_or_text(answer)
        if answer.strip() == "true" and not self.schema and _ASKS_FOR_TRUE.search(self.text):
            return True
        return answer if answer.strip() else UNCLEAR


@dataclass(frozen=True)
class ToolApproval:
    """One action held by LangChain's `HumanInTheLoopMiddleware`."""

    action: dict[str, Any]
    allowed: list[str]
    takes_more = False

    @property
    def choices(self) -> list[str]:
        return [decision for decision in ("approve", "reject") if decision in self.allowed]

    @property
    def text(self) -> str:
        name, args = self.action.get("name"), self.action.get("args")
        # The middleware's stock description ends with the tool and its arguments.
        lead = str(self.action.get("description") or "").partition("\n\nTool: ")[0]
        return f"{lead}\n\nRun `{name}` with these arguments?\n\n{json_block(args)}".lstrip()

    @property
    def hint(self) -> str:
        ways = {
            "approve": '"approve"',
            "reject": '"reject" (with a reason, if you like)',
            "edit": '"edit" and the new arguments as JSON',
            "respond": '"respond" and what the tool should return',
        }
        return "Reply " + ", or ".join(ways[way] for way in ways if way in self.allowed) + "."

    def read(self, answer: Any) -> Any:
        decision = self._decision(json_or_text(answer) if isinstance(answer, str) else answer)
        if not isinstance(decision, dict) or decision.get("type") not in self.allowed:
            return UNCLEAR
        match decision:
            case {"type": "edit", "edited_action": {"args": dict()} as edited}:
                return decision | {"edited_action": {"name": self.action.get("name"), **edited}}
            case {"type": "respond", "message": str()}:
                return decision
        return UNCLEAR if decision["type"] in ("edit", "respond") else decision

    def _decision(self, answer: Any) -> Any:
        if isinstance(answer, bool):
            return {"type": "approve" if answer else "reject"}
        if not isinstance(answer, str):
            return answer
        verb, rest = [*answer.split(maxsplit=1), "", ""][:2]
        match verb.casefold().rstrip(":"), consent(answer):
            case "edit", _:
                return {"type": "edit", "edited_action": {"args": json_or_text(rest)}}
            case "respond", _:
                return {"type": "respond", "message": rest or None}
            case _, True:
                return {"type": "approve"}
            case _, False:
                reason = {} if is_bare_no(answer) else {"message": answer.strip()}
                return {"type": "reject", **reason}
        return None


@dataclass(frozen=True)
class InboxRequest:
    """A `HumanInterrupt`, as graphs write it for LangChain's Agent Inbox."""

    request: dict[str, Any]

    @property
    def choices(self) -> list[str]:
        return [way for way in ("accept", "ignore") if self._allows(way)]

    @property
    def takes_more(self) -> bool:
        return self._allows("respond") or self._allows("edit")

    @property
    def text(self) -> str:
        action, args = self._action["action"], self._action["args"]
        title = f"Run `{action}`?" if self._allows("accept") else f"**{action}**"
        parts = (self.request.get("description"), title, args and json_block(args))
        return "\n\n".join(str(part).strip() for part in parts if part)

    @property
    def hint(self) -> str:
        ways = {
            "accept": '"accept"',
            "ignore": '"ignore"',
            "edit": '"edit" and the changed arguments as JSON',
            "respond": "in your own words",
        }
        return "Reply " + ", or ".join(ways[way] for way in ways if self._allows(way)) + "."

    def read(self, answer: Any) -> Any:
        if isinstance(answer, str) and isinstance(data := json_or_text(answer), dict):
            answer = data
        elif isinstance(answer, bool):
            answer = {"type": "accept" if answer else "ignore"}
        elif isinstance(answer, str):
            answer = self._response(answer.strip())
        match answer:
            case {"type": "accept"} if self._allows("accept"):
                return {"type": "accept", "args": self._action}
            case {"type": "ignore"} if self._allows("ignore"):
                return {"type": "ignore", "args": None}
            case {"type": "response", "args": str(text)} if text and self._allows("respond"):
                return {"type": "response", "args": text}
            case {"type": "edit", "args": {"args": dict(args)}} if self._allows("edit"):
                return {"type": "edit", "args": self._action | {"args": args}}
        return UNCLEAR

    def _response(self, text: str) -> Any:
        if edit := re.fullmatch(r"(?is)edit:?\s*([{`].*)", text):
            changed, args = json_or_text(edit[1]), self._action["args"]
            is_valid = isinstance(changed, dict) and isinstance(args, dict)
            return {"type": "edit", "args": {"args": args | changed}} if is_valid else None
        if said := re.fullmatch(r"(?s)(?:[Rr]espond:|respond\s)\s*(.*)", text):
            return {"type": "response", "args": said[1]}
        if consent(text) and self._allows("accept"):
            return {"type": "accept"}
        is_refusal = is_bare_no(text) or (consent(text) is False and not self._allows("respond"))
        if re.fullmatch(r"(?i)(ignore|skip)( it)?[.!]?", text) or (
            is_refusal and self._allows("ignore")
        ):
            return {"type": "ignore"}
        return {"type": "response", "args": text}

    @property
    def _action(self) -> dict[str, Any]:
        return {"args": {}, **self.request["action_request"]}

    def _allows(self, way: str) -> bool:
        return bool(self.request["config"].get(f"allow_{way}"))


@dataclass(frozen=True)
class Breakpoint:
    """A static breakpoint. The answer is whether to go on, or the state values to go on with."""

    value: dict[str, Any]

    @property
    def choices(self) -> list[str]:
        return ["yes", "no"]

    @property
    def takes_more(self) -> bool:
        return bool(self.value.get("feedback") or self.value.get("editable"))

    @property
    def text(self) -> str:
        review = [_labelled(key, value) for key, value in self.value.get("review", {}).items()]
        paragraphs = [*review, self.value["question"]]
        if calls := self.value.get("tool_calls"):
            paragraphs.append(json_block({"tool_calls": calls}))
        return "\n\n".join(paragraphs)

    @property
    def hint(self) -> str:
        ways = ['"yes" or "no"']
        if feedback := self.value.get("feedback"):
            ways.append("with feedback" if feedback["as_typed"] else '"feedback:" and your words')
        if editable := self.value.get("editable"):
            ways.append(f"with a JSON object that sets {' or '.join(f'`{k}`' for k in editable)}")
        return f"Reply {', or '.join(ways)}."

    def read(self, answer: Any) -> Any:
        data = json_or_text(answer) if isinstance(answer, str) else answer
        if isinstance(data, dict):
            return data if data and data.keys() <= {*self.value.get("editable", ())} else UNCLEAR
        if not isinstance(answer, str):
            return answer if isinstance(answer, bool) else UNCLEAR
        agreed, text = consent(answer), re.sub(r"(?i)^\s*feedback:", "", answer)
        feedback = self.value.get("feedback")
        if feedback and (feedback["as_typed"] or text != answer) and text.strip():
            return agreed if agreed or is_bare_no(answer) else {feedback["key"]: text.strip()}
        return UNCLEAR if agreed is None else agreed


def _labelled(key: str, value: Any) -> str:
    shown = value if isinstance(value, str) else json_block(value)
    return f"**{key}**\n\n{shown[:MAX_REVIEWED]}" + ("…" if len(shown) > MAX_REVIEWED else "")


@dataclass(frozen=True)
class Elicitation:
    """One request of an MCP server, which LangChain's MCP client has passed on."""

    tool: str
    request: dict[str, Any]
    takes_more = False

    @property
    def choices(self) -> list[str]:
        if len(self._fields) == 1:
            return self._only_field.choices
        return [] if self._fields else ["yes", "no"]

    @property
    def text(self) -> str:
        lines = [f"- `{name}`: {_described(field)}" for name, field in self._fields.items()]
        details = self.request.get("url") or ("\n".join(lines) if len(lines) > 1 else "")
        return f"The tool `{self.tool}` asks: {self.request.get('message')}\n\n{details}".strip()

    @property
    def hint(self) -> str:
        if "url" in self.request:
            return 'Open the link, and then reply "yes". Reply "no" to decline.'
        if len(self._fields) > 1:
            return 'Reply with a JSON object that has these keys, or "no" to decline.'
        if not self._fields or self.choices == ["yes", "no"]:
            return 'Reply "yes" or "no".'
        [(name, field)] = self._fields.items()
        return f'Reply with `{name}`: {_described(field)}. To decline, reply "no".'

    def read(self, answer: Any) -> Any:
        data = json_or_text(answer) if isinstance(answer, str) else answer
        if isinstance(data, dict):
            if "action" not in data or "action" in self._fields:
                return self._accept(data)
            if data["action"] == "accept":  # MCP's own form of an answer
                return self._accept(data.get("content") or {})
            return (
                {"action": data["action"]} if data["action"] in ("decline", "cancel") else UNCLEAR
            )
        if isinstance(answer, str) and answer.strip().casefold() == "cancel":
            return {"action": "cancel"}
        is_choice = self._fields and self.choices
        if is_choice and (chosen := self._only_field.read(answer)) is not UNCLEAR:
            return self._accept(dict.fromkeys(self._fields, chosen))
        agreed = consent(answer) if isinstance(answer, str) else answer
        is_typed_in = len(self._fields) == 1 and not self.choices
        if agreed is False and not (is_typed_in and answer and not is_bare_no(answer)):
            return {"action": "decline"}
        if is_typed_in:
            return self._accept(dict.fromkeys(self._fields, self._only_field.read(answer)))
        return self._accept({}) if agreed is True else UNCLEAR

    def _accept(self, content: Any) -> Any:
        schema = self.request.get("requested_schema", {})
        is_whole = isinstance(content, dict) and content.keys() >= {*schema.get("required", ())}
        if not (is_whole and all(_fits(v, self._fields.get(k)) for k, v in content.items())):
            return UNCLEAR
        return {"action": "accept", **({"content": content} if schema else {})}

    @property
    def _fields(self) -> dict[str, Any]:
        return dict(self.request.get("requested_schema", {}).get("properties", {}))

    @property
    def _only_field(self) -> OpenQuestion:
        [field] = self._fields.values()
        return OpenQuestion("", field | ({"enum": _options(field)} if _options(field) else {}))


def _options(field: dict[str, Any]) -> list[Any]:
    return field.get("enum") or [each.get("const") for each in field.get("oneOf", ())]


def _described(field: dict[str, Any]) -> str:
    kind = " or ".join(map(str, _options(field) or [field.get("type", "any value")]))
    return f"{field['description']} ({kind})" if "description" in field else kind


def _fits(value: Any, field: dict[str, Any] | None) -> bool:
    """Checks the type and the choices. The server checks the finer rules, such as a length."""
    if field is None or value is UNCLEAR or value not in field.get("enum", [value]):
        return False
    return type(value) in _JSON_TYPES.get(str(field.get("type")), [type(value)])
