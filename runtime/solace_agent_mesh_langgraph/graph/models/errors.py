"""Tells the user which kind of error a model's provider gave, and whether to try again.

The error's own text stays in the log: it may quote a key or a prompt.
"""

import re
from typing import Any

from langchain_core.messages import BaseMessage

from .endings import LEFT_OUT, ModelFailure, Repair

LONG_TURN = 2000  # characters: a turn with fewer has not filled any model's context by itself
_PROVIDERS = ("openai", "anthropic", "google.genai", "groq", "mistralai", "ollama", "litellm")
_OUTGROWN = "This chat has grown too long for the model. Please start a new one."

# The first whose pattern is in the error's classes, status or text counts.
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


def is_from_a_provider(error: BaseException) -> bool:
    """For a node that calls a provider's own client, with no LangChain model."""
    return type(error).__module__.startswith(_PROVIDERS)


def failure_of_call(error: BaseException, prompt: list[BaseMessage]) -> ModelFailure | None:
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
