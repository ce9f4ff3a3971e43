"""An MCP server's request for input, as a question."""

from dataclasses import dataclass
from typing import Any

from ...jsontext import json_or_text
from .consent import consent, is_bare_no
from .kinds import UNCLEAR, OpenQuestion

_JSON_TYPES: dict[str, list[type]] = {
    "array": [list],
    "boolean": [bool],
    "integer": [int],
    "number": [int, float],
    "string": [str],
}


@dataclass(frozen=True)
class Elicitation:
    """One request of an MCP server, which LangChain's MCP client has passed on."""

    tool: str
    request: dict[str, Any]
    takes_more = False

    @property
    def choices(self) -> list[str]:
        is_choice = len(self._fields) == 1 and self._only_field.choices
        return self._only_field.choices if is_choice else [] if self._fields else ["yes", "no"]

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
            if "action" in data and "action" not in self._fields:  # MCP's own form of an answer
                ends = data["action"] in ("decline", "cancel")
                is_accepted = data["action"] == "accept"
                content = self._accept(data.get("content") or {}) if is_accepted else UNCLEAR
                return {"action": data["action"]} if ends else content
            return self._accept(data)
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
    """MCP allows only flat forms. The server checks the finer rules, such as a length."""
    if field is None or value is UNCLEAR or value not in field.get("enum", [value]):
        return False
    return type(value) in _JSON_TYPES.get(str(field.get("type")), [type(value)])
