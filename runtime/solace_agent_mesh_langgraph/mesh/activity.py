"""The engine's events as the signals of SAM's status line and Activity view."""

from dataclasses import asdict
from typing import Any

from ..engine.channel import Event, ModelCall, ModelResult, Status, ToolCall, ToolResult
from ..tasks import Usage
from .guillemets import defuse

MAX_STATUS_LENGTH = 2000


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
