"""The kinds of question that a paused graph asks, and what counts as an answer to each."""

from dataclasses import dataclass
from typing import Any

from ...jsontext import dump, json_or_text
from .consent import BareNo, consent, is_bare_no

UNCLEAR: Any = object()
_TEXT_KEYS = ("question", "message", "prompt", "text", "description")


@dataclass(frozen=True)
class OpenQuestion:
    """`interrupt(value)`: the graph gets the answer as it was given, or as its schema's type."""

    value: Any
    schema: dict[str, Any]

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
        return lead if rest in (None, {}) else f"{lead}\n\n{_json_block(rest)}"

    @property
    def hint(self) -> str:
        if self.choices:
            return "Reply " + " or ".join(f'"{choice}"' for choice in self.choices) + "."
        if fields := self.schema.get("properties"):
            return f"Reply with a JSON object that has: {', '.join(fields)}."
        return ""

    def read(self, answer: Any) -> Any:
        if not isinstance(answer, str):
            return UNCLEAR if answer is None else answer
        if self.schema.get("type") == "boolean":
            agreed = consent(answer)
            return UNCLEAR if agreed is None else agreed
        if "enum" in self.schema:
            named = {str(choice).casefold(): choice for choice in self.schema["enum"]}
            return named.get(answer.strip().casefold(), UNCLEAR)
        if self.schema and self.schema.get("type") != "string":
            return json_or_text(answer)
        if is_bare_no(answer):
            return BareNo(answer)
        return answer if answer.strip() else UNCLEAR


@dataclass(frozen=True)
class ToolApproval:
    """One action held by LangChain's `HumanInTheLoopMiddleware`."""

    action: dict[str, Any]
    allowed: list[str]

    @property
    def choices(self) -> list[str]:
        return [decision for decision in ("approve", "reject") if decision in self.allowed]

    @property
    def text(self) -> str:
        name, args = self.action.get("name"), self.action.get("args")
        # The middleware's stock description ends with the tool and its arguments.
        lead = str(self.action.get("description") or "").partition("\n\nTool: ")[0]
        return f"{lead}\n\nRun `{name}` with these arguments?\n\n{_json_block(args)}".lstrip()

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
        edited = decision.get("edited_action")
        complete = {
            "edit": isinstance(edited, dict) and isinstance(edited.get("args"), dict),
            "respond": isinstance(decision.get("message"), str),
        }
        if not complete.get(decision["type"], True):
            return UNCLEAR
        if decision["type"] == "edit":
            return decision | {"edited_action": {"name": self.action.get("name"), **edited}}  # type: ignore[dict-item]
        return decision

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


QuestionKind = OpenQuestion | ToolApproval


def kinds_of(value: Any, schema: dict[str, Any]) -> list[QuestionKind]:
    """One interrupt asks one thing, except that the middleware asks about each of its actions."""
    match value:
        case {"action_requests": [_, *_] as actions, "review_configs": [*configs]} if all(
            isinstance(each, dict) for each in (*actions, *configs)
        ):
            allowed = {c.get("action_name"): c.get("allowed_decisions", []) for c in configs}
            return [ToolApproval(a, allowed.get(a.get("name"), [])) for a in actions]
        case {"type": "tool_approval", "name": _, "args": _} if schema:
            kinds = [schema, *schema.get("$defs", {}).values()]
            types = [kind.get("properties", {}).get("type", {}).get("const") for kind in kinds]
            return [ToolApproval(value, [each for each in types if each])]
    return [OpenQuestion(value, schema)]


def _json_block(value: Any) -> str:
    return f"```json\n{dump(value, indent=2)}\n```"
