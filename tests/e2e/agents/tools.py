"""A tool-calling agent, two of whose tools need approval."""

import asyncio
import os

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.config import get_stream_writer
from models import ToolUser


@tool
def add(a: int, b: int) -> str:
    """Adds."""
    return f"sum {a + b}"


@tool
async def wait(seconds: float) -> str:
    """Waits."""
    get_stream_writer()("waiting")
    await asyncio.sleep(seconds)
    return "waited"


@tool
def explode() -> str:
    """Fails."""
    raise RuntimeError("boom")


@tool
def pay(amount: int) -> str:
    """Pays."""
    return f"paid {amount}"


@tool
def delete(name: str) -> str:
    """Deletes."""
    return f"deleted {name}"


approvals = HumanInTheLoopMiddleware(
    {"pay": True, "delete": {"allowed_decisions": ["approve", "reject"]}},
    interrupt_mode=os.environ.get("INTERRUPT_MODE", "batched"),
)
graph = create_agent(ToolUser(), [add, wait, explode, pay, delete], middleware=[approvals])
