"""Finds the MCP sessions that a factory holds, and tells whether each still has its server.

Every MCP client for LangChain is built on the SDK's `ClientSession`, but none reports its death.
"""

import asyncio
import gc
import logging
import sys
from contextvars import Context
from types import FrameType, ModuleType
from typing import Any

ANSWER_SECONDS = 2
# A server that knows no ping has answered, and one that is slow (in SDK 1 and 2) may be busy.
_CODES_OF_THE_LIVING = (-32601, 408, -32001)
# These lead to the rest of the process, which may have sessions of its own.
_SHARED = (
    type,
    ModuleType,
    FrameType,
    Context,
    logging.Logger,
    asyncio.Future,
    asyncio.AbstractEventLoop,
)


def held_by(*owners: object) -> list[Any]:
    """Follows the owners' references, such as a generator's variables and a tool's closure."""
    if not (sdk := sys.modules.get("mcp.client.session")):
        return []
    sessions, left = [], list(owners)
    # Each function refers to the globals of its module, which are shared too.
    seen = {id(getattr(module, "__dict__", None)) for module in list(sys.modules.values())}
    while left:
        each = left.pop()
        if not gc.is_tracked(each) or id(each) in seen:
            continue
        seen.add(id(each))
        kind = type(each)  # and not `isinstance`, which would wake a lazy proxy
        if sdk.ClientSession in kind.__mro__:
            sessions.append(each)
        elif not issubclass(kind, _SHARED):
            left += gc.get_referents(each)
    return sessions


async def ping(session: Any) -> Exception | None:
    """The error that shows the session to be dead, if it is."""
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            await session.send_ping()
    except TimeoutError:
        pass
    except Exception as error:
        if getattr(getattr(error, "error", None), "code", None) not in _CODES_OF_THE_LIVING:
            return error
    return None
