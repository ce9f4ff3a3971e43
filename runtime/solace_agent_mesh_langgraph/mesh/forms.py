"""SAM 2's forms: a question as an A2UI surface, and the answer that comes back."""

from datetime import UTC, datetime
from typing import Any

from ..graph.interrupts.kinds import ToolApproval
from ..graph.interrupts.questions import QuestionKind, kinds
from ..protocol.jsonrpc import Json
from ..tasks import Content, Outcome

FORM_SECONDS = 45 * 60
_CATALOG = "https://a2ui.org/specification/v0_9/basic_catalog.json"


def form(request_id: str, outcome: Outcome) -> Json:
    asked = kinds(outcome.questions)
    buttons = _choice_buttons(asked)
    has_fields = not buttons or asked[0].takes_more
    # Slack and Teams drop a text with no variant. Slack neither escapes nor shortens the first
    # text, so that one is ours. It puts all fields after all texts, so numbers tie them together.
    title = "Approval needed" if isinstance(asked[0], ToolApproval) else "Input needed"
    shown = [_text("title", title, "h3")]
    for index, kind in enumerate(asked):
        number = f"{index + 1}. " if len(asked) > 1 else ""
        text = f"{kind.text}\n\n{kind.hint}".strip() if has_fields else kind.text
        shown.append(_text(f"ask{index}", number + text, "body"))
        if has_fields:
            shown.append(
                {
                    "id": f"field{index}",
                    "component": "TextField",
                    "label": f"Answer {index + 1}" if number else "Your answer",
                    "value": {"path": f"/answers/q{index}"},
                }
            )
    if has_fields:
        buttons["Send"] = {"answers": {"path": "/answers"}}
    controls = [
        component
        for index, (label, context) in enumerate([*buttons.items(), ("Cancel", None)])
        for component in _button(f"button{index}", label, context)
    ]
    shown.append(_group("buttons", "Row", controls[::2]))
    return {
        "type": "user_input_request",
        "request_id": request_id,
        "expires_at": datetime.fromtimestamp(outcome.ended_at + FORM_SECONDS, UTC).isoformat(),
        "source": "tool_approval" if isinstance(asked[0], ToolApproval) else "ask_user_question",
        "surface": {
            "surfaceId": request_id,
            "catalogId": _CATALOG,
            "dataModel": {"answers": {f"q{index}": "" for index in range(len(asked))}},
            "components": [_group("root", "Column", shown), *shown, *controls],
        },
    }


def response_in(params: Json) -> Json | None:
    match params:
        case {"message": {"parts": [*parts]}}:
            for part in parts:
                match part:
                    case {"data": {"type": "user_input_response"} as response}:
                        return dict(response)
    return None


def answer_in(data: Any) -> Content:
    """The form's values as the message that the user could have typed."""
    match data:
        case {"approved": bool(approved)}:
            return Content("yes" if approved else "no")
        case {"choice": str(choice)}:
            return Content(choice)
        case {"answers": dict(answers)}:
            others = data["other_text"] if isinstance(data.get("other_text"), dict) else {}
            texts = [_typed(answers.get(f"q{i}"), others.get(f"q{i}")) for i in range(len(answers))]
            numbered = {str(number): text for number, text in enumerate(texts, 1)}
            return Content(texts[0]) if len(texts) == 1 else Content(data=[numbered])
    return Content()


def _typed(answer: Any, other: Any) -> str:
    return str((other if answer == "__other__" else answer) or "")


def _choice_buttons(asked: list[QuestionKind]) -> dict[str, Json]:
    approvals = {"yes": True, "approve": True, "no": False, "reject": False}
    choices = asked[0].choices if len(asked) == 1 else []
    if choices in (["yes", "no"], ["approve", "reject"]):
        return {choice.capitalize(): {"approved": approvals[choice]} for choice in choices}
    return {choice: {"choice": choice} for choice in choices}


def _text(name: str, text: str, variant: str) -> Json:
    return {"id": name, "component": "Text", "text": text, "variant": variant}


def _button(name: str, label: str, context: Json | None) -> list[Json]:
    event = {"name": "submit" if context else "cancel", "context": context or {}}
    return [
        {"id": name, "component": "Button", "child": f"{name}label", "action": {"event": event}},
        {"id": f"{name}label", "component": "Text", "text": label},
    ]


def _group(name: str, kind: str, children: list[Json]) -> Json:
    ids = [child["id"] for child in children]
    return {"id": name, "component": kind, "children": {"explicitList": ids}}
