"""What SAM's gateways show of a task: the Activity view, SAM 2's forms, and text in guillemets."""

import re
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from ..engine.channel import Event, ModelCall, ModelResult, Status, ToolCall, ToolResult
from ..graph.interrupts.kinds import ToolApproval
from ..graph.interrupts.questions import QuestionKind, kinds
from ..protocol.jsonrpc import Json
from ..tasks import Content, Outcome, Usage

MAX_STATUS_LENGTH = 2000
FORM_SECONDS = 45 * 60
LONGEST_QUOTE = 500

_CATALOG = "https://a2ui.org/specification/v0_9/basic_catalog.json"
_OPENING = re.compile(rf"«(?:([^«»]{{0,{LONGEST_QUOTE}}})»)?")
_UNDECIDED = re.compile(rf"«[^«»]{{0,{LONGEST_QUOTE}}}\Z")
_INSTRUCTION = re.compile(r"[a-zA-Z0-9_]+:")
_WORD_JOINER = "\u2060"


def signal(event: Event) -> dict[str, Any] | None:
    match event:
        case Status(text):
            shown = defuse(text[:MAX_STATUS_LENGTH])
            return {"type": "agent_progress_update", "status_text": shown}
        case ToolCall(call_id, name, args):
            call = {"tool_name": name, "function_call_id": call_id}
            return {"type": "tool_invocation_start", "tool_args": args, **call}
        case ToolResult(call_id, name, result):
            call = {"tool_name": name, "function_call_id": call_id}
            return {"type": "tool_result", "result_data": result, **call}
        case ModelCall(model, prompt):
            contents = [{"role": "user", "parts": [{"text": prompt}]}]
            request = {"model": model, "contents": contents, "config": {}}
            return {"type": "llm_invocation", "request": request}
        case ModelResult(model, text, tool_calls, usage):
            parts: list[Any] = [{"text": text}] if text else []
            parts += [{"function_call": asdict(call)} for call in tool_calls]
            data = {"content": {"role": "model", "parts": parts}, "partial": False}
            spent = {"usage": {**usage.tokens, "model": model}} if usage else {}
            return {"type": "llm_response", "data": data, **spent}
    return None


def token_usage(by_model: dict[str, Usage]) -> dict[str, Any]:
    """The Web UI's context meter is for the model that has read the most."""
    models = {model: usage.tokens for model, usage in by_model.items()}
    total = {kind: sum(usage[kind] for usage in models.values()) for kind in Usage().tokens}
    for model, usage in by_model.items():
        if usage.max_input_tokens:
            models[model]["max_input_tokens"] = usage.max_input_tokens
    busiest = max(by_model.values(), key=lambda usage: usage.input_tokens)
    return {
        **{f"total_{kind}": count for kind, count in total.items()},
        "total_tokens": total["input_tokens"] + total["output_tokens"],
        "last_input_tokens": busiest.last_input_tokens,
        "by_model": models,
        "by_source": {"agent": total},
    }


# A form is a question as an A2UI surface.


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


# SAM's gateway reads `«word:...»` as an instruction, and drops whatever follows a `«` that is
# never closed.


def defuse(text: str) -> str:
    return _OPENING.sub(_harmless, text)


def split_undecided(text: str) -> tuple[str, str]:
    """The part of a stream that can go out now, and an open quotation that may yet close."""
    found = _UNDECIDED.search(text, max(text.rfind("«"), 0))
    return (text[: found.start()], found[0]) if found else (text, "")


def _harmless(opening: re.Match[str]) -> str:
    if opening[1] is None:
        return "\u2039\u2039"
    return f"«{_WORD_JOINER}{opening[1]}»" if _INSTRUCTION.match(opening[1]) else opening[0]
