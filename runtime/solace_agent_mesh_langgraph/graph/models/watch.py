"""Follows every model call of a turn: counts it, limits it, and notes how it ended."""

import json
import logging
import re
import sys
import traceback
from collections import defaultdict
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphRecursionError

from ...settings.serving import EngineSettings
from ...tasks import Usage
from ..steps import StepLog
from .replies import CUT_CALL, LEFT_OUT, ModelFailure, Repair, ending_of

log = logging.getLogger(__name__)

_TOO_MANY_STEPS = "It was stopped at its graph's recursion_limit. Try a narrower request."
_windows: dict[str, int] = {}  # how many tokens each model takes in; 0 if that is not known


@dataclass
class _Call:
    model: str
    prompt: list[BaseMessage]
    arguments: defaultdict[Any, list[str]] = field(default_factory=lambda: defaultdict(list))


class ModelWatch(BaseCallbackHandler):
    """Called on whichever thread the model runs. What it raises is raised by the call."""

    run_inline = raise_error = True

    def __init__(self, settings: EngineSettings, steps: StepLog) -> None:
        self.last_reply: AIMessage | None = None
        self.broken: list[AIMessage] = []  # the replies that did not end as they should
        self._settings, self._steps = settings, steps
        self._running: dict[UUID, _Call] = {}
        self._calls = self._tokens = 0  # so far, for the limits
        self._counts: list[tuple[str, Usage]] = []
        self._failed: dict[BaseException, _Call] = {}
        self._limit: str | None = None  # why no further step may start

    @property
    def usage(self) -> dict[str, Usage]:
        totals: dict[str, Usage] = {}
        for model, usage in self._counts:
            totals[model] = totals[model].followed_by(usage) if model in totals else usage
        return totals

    def check_limits(self, *_: Any, **__: Any) -> None:
        """Raises at every step once a limit is reached, since a graph may catch the error."""
        if self._limit:
            raise ModelFailure("limit", self._limit)

    def explain(self, error: BaseException) -> ModelFailure | None:
        """None if the error is not about a model."""
        if self._limit:
            return ModelFailure("limit", self._limit)
        if isinstance(error, ModelFailure):
            return error
        if isinstance(error, GraphRecursionError):
            return ModelFailure("limit", _TOO_MANY_STEPS)
        call = self._failed.get(error)
        if call or _is_from_a_provider(error):
            return _failure_of_call(error, call.prompt if call else [])
        return self.explain(error.__cause__) if error.__cause__ else None

    def forget(self) -> None:
        """Drops the errors: their tracebacks refer to this watch, and the cycle holds the state."""
        self._failed.clear()

    # From LangChain, which skips a handler that ignores the event.

    @property
    def ignore_chain(self) -> bool:
        return self._limit is None

    on_chain_start = check_limits

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **call: Any
    ) -> None:
        self._calls += 1
        self._limit = self._limit or self._limit_reached()
        self.check_limits()
        model = model_name(serialized, call)
        self._running[run_id] = _Call(model, messages[0])
        self._steps.begin(run_id, "model", model, call.get("metadata") or {})
        if model not in _windows and len(_windows) < 1000:
            _windows[model] = _window_of_caller()

    def on_llm_start(self, serialized: Any, prompts: list[str], **call: Any) -> None:
        self.on_chat_model_start(serialized, [[]], **call)

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **_: Any) -> None:
        for piece in getattr(getattr(chunk, "message", None), "tool_call_chunks", ()):
            key = piece["id"] if piece.get("index") is None else piece["index"]
            self._running[run_id].arguments[key].append(piece["args"] or "")

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        call, reply = self._running.pop(run_id, None), reply_in(response)
        if call is None or reply is None:
            self._steps.end(run_id, [each.text for group in response.generations for each in group])
            return
        # LangChain completes the JSON of a streamed call that broke off, and the tool would run.
        is_cut = not all(_is_whole("".join(pieces)) for pieces in call.arguments.values())
        self.last_reply, ending = reply, "cut" if is_cut and reply.tool_calls else ending_of(reply)
        usage = usage_of(reply)
        self._steps.end(run_id, reply, "failed" if ending else "done", usage)
        if usage:
            self._tokens += usage.input_tokens + usage.output_tokens
            window = _windows.get(call.model, 0)
            last = replace(usage, last_input_tokens=usage.input_tokens, max_input_tokens=window)
            self._counts.append((call.model, last))
        elif reply.response_metadata.get("model_provider") == "openai":
            _warn_of_no_usage(call.model)
        if ending:
            self.broken.append(reply)
            self._note_problem(call, ending)
        if reply.tool_calls and ending in ("cut", "filtered", "refused"):
            raise ModelFailure("cut", CUT_CALL)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._steps.fail(run_id, error)
        if (call := self._running.pop(run_id, None)) and isinstance(error, Exception):
            self._failed[error] = call
            failure = _failure_of_call(error, call.prompt)
            self._note_problem(call, failure.kind if failure else "error")

    def _note_problem(self, call: _Call, kind: str) -> None:
        log.warning("A call of the model %.100r ended badly: %s", call.model, kind)
        self._counts.append((call.model, Usage(problems=(kind,))))

    def _limit_reached(self) -> str | None:
        calls, tokens = self._settings.max_model_calls, self._settings.max_tokens
        if 0 < calls < self._calls:
            reached = f"{calls:,} model calls (SAM_MAX_MODEL_CALLS)"
        elif 0 < tokens <= self._tokens:
            reached = f"{tokens:,} tokens (SAM_MAX_TOKENS)"
        else:
            return None
        return f"It was stopped at its limit of {reached}. Try a narrower request."


# LangChain adds the handler to every run in this context, even one with callbacks of its own.
model_watch: ContextVar[ModelWatch | None] = ContextVar("model_watch", default=None)
register_configure_hook(model_watch, inheritable=True)


def model_name(serialized: Any, call: dict[str, Any]) -> str:
    named = (call.get("metadata") or {}).get("ls_model_name") or (serialized or {}).get("name")
    return str(named or "model")


def reply_in(response: LLMResult) -> AIMessage | None:
    first = next((each for group in response.generations for each in group), None)
    reply = getattr(first, "message", None)
    return reply if isinstance(reply, AIMessage) else None


def usage_of(reply: AIMessage) -> Usage | None:
    if not (counted := reply.usage_metadata):
        return None
    cached = counted.get("input_token_details", {}).get("cache_read") or 0
    return Usage(counted["input_tokens"], counted["output_tokens"], cached)


@lru_cache(maxsize=100)  # once for each model
def _warn_of_no_usage(model: str) -> None:
    log.warning(
        "The model %.100r reports no usage, so neither the metrics nor SAM_MAX_TOKENS count its "
        "tokens. Give a ChatOpenAI that has a base_url the option stream_usage=True.",
        model,
    )


def _is_whole(arguments: str) -> bool:
    try:
        json.JSONDecoder(strict=False).raw_decode(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return False
    return True


def _window_of_caller() -> int:
    """Finds the model's profile on the stack, since a callback is not told of it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "langchain_core.language_models.chat_models":
            profile = getattr(frame.f_locals.get("self"), "profile", None)
            return int((profile or {}).get("max_input_tokens") or 0)
    return 0


# The user is told which kind of error a model's provider gave, and whether to try again.
# The error's own text stays in the log: it may quote a key or a prompt.


LONG_TURN = 2000  # characters: a turn with fewer has not filled any model's context by itself
_PROVIDERS = ("openai", "anthropic", "google.genai", "groq", "mistralai", "ollama", "litellm")
_OUTGROWN = "This chat has grown too long for the model. Please start a new one."

# Each has a kind, a pattern, a repair and a text. The first whose pattern is found in the error's
# classes, status or text counts.
_KINDS: list[tuple[str, str, Repair, str]] = [
    (
        "overflow",
        r"contextoverflow|context[ _](length|window|size|limit)|(prompt|input) is too long"
        r"|request[ _]too[ _]large|string_above_max|maximum number of tokens|status 413",
        "long",
        "Your message or a tool's result was too long for the model, and has been left out of "
        "this chat. Try again with less, or start a new chat.",
    ),
    (
        "filtered",
        r"content[ _](filter|policy|management policy)|invalid_prompt|refusalerror",
        "untaken",
        f"The model's provider blocked the request. {LEFT_OUT}",
    ),
    (
        "quota",
        r"insufficient_quota|credit balance|status 402",
        "nothing",
        "Its account with the model's provider is out of credit. Tell whoever runs the agent.",
    ),
    (
        "rate-limit",
        r"ratelimit|throttling|status 429",
        "nothing",
        "The model's provider is limiting its rate of requests. Try again in a minute.",
    ),
    (
        "login",
        r"authentication|permissiondenied|credentialserror|api[ _]key|status 40[13]",
        "nothing",
        "The model's provider refused its key or login. Trying again will not help, so tell "
        "whoever runs the agent.",
    ),
    (
        "unknown-model",
        r"notfound|status 404",
        "nothing",
        "Its provider does not have the model that it asks for. Tell whoever runs the agent.",
    ),
    (
        "invalid",
        r"invalidrequest|badrequest|status 4(00|22)",
        "untaken",
        f"The model's provider did not accept the request. {LEFT_OUT} If other messages fail too, "
        "tell whoever runs the agent.",
    ),
    (
        "outage",
        r"connect|timeout|overloaded|protocolerror|apierror|status 5\d\d",
        "nothing",
        "The model's provider is overloaded or cannot be reached. Try again in a while.",
    ),
]


def _is_from_a_provider(error: BaseException) -> bool:
    """For a node that calls a provider's own client, with no LangChain model."""
    return type(error).__module__.startswith(_PROVIDERS)


def _failure_of_call(error: BaseException, prompt: list[BaseMessage]) -> ModelFailure | None:
    classes = " ".join(kind.__name__ for kind in type(error).__mro__)
    described = f"{classes} status {_status(error)} {str(error)[:2000]}".lower()
    for kind, pattern, repair, text in _KINDS:
        if re.search(pattern, described):
            is_outgrown = kind == "overflow" and _has_outgrown(prompt)
            return (
                ModelFailure(kind, _OUTGROWN) if is_outgrown else ModelFailure(kind, text, repair)
            )
    return None


def _status(error: Any) -> Any:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    holders = ((error, "status_code"), (response, "status_code"), (error, "code"))
    return next(filter(None, (getattr(each, name, None) for each, name in holders)), None)


def _has_outgrown(prompt: list[BaseMessage]) -> bool:
    """Whether earlier turns fill the prompt, and not this one or the instructions."""
    answers = (i for i, each in enumerate(prompt) if each.response_metadata and each.type == "ai")
    end = max((i + 1 for i in answers if not getattr(prompt[i], "tool_calls", None)), default=0)
    sizes = [(each.type, len(str(each.content))) for each in prompt]
    instructions = sum(size for kind, size in sizes if kind == "system")
    earlier = sum(size for kind, size in sizes[:end] if kind != "system")
    # Of the user's messages since the last answer, all but one are from turns that failed too.
    asked = max((size for kind, size in sizes[end:] if kind == "human"), default=0)
    work = sum(size for kind, size in sizes[end:] if kind not in ("human", "system"))
    return asked + work < LONG_TURN and earlier > instructions
