"""Looks up and refunds orders, remembers each customer's wishes, and charts a CSV."""

import csv
import os
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

from charts import bar_chart
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, dynamic_prompt
from langchain.mcp import MCPAdapter
from langchain_openai import ChatOpenAI
from langgraph.config import get_store

from solace_agent_mesh_langgraph import chat_files, current_task, send_file

INSTRUCTIONS = "You are a shop's support agent. Look an order up before you refund it."


def wishes() -> tuple[str, str]:
    """Where the store keeps this customer's wishes. All users share the store."""
    return "wishes", current_task().user_id


async def remember(topic: str, wish: str) -> str:
    """Notes a wish of the customer for all later chats. It replaces one on the same topic."""
    await get_store().aput(wishes(), topic, {"wish": wish})
    return "Noted."


@dynamic_prompt
async def instructions(request) -> str:
    known = [item.value["wish"] for item in await get_store().asearch(wishes())]
    return f"{INSTRUCTIONS}\nThis customer's wishes: {'; '.join(known) or 'none yet'}"


async def chart(labels: str, numbers: str) -> str:
    """Sends the customer a chart of their latest CSV file: one column's sums, by another."""
    tables = [file for file in await chat_files() if file.name.lower().endswith(".csv")]
    if not tables:
        return "No CSV file has been uploaded. Ask for one."
    lines = (await tables[-1].read()).decode("utf-8-sig", errors="replace").splitlines()
    rows, sums = csv.DictReader(lines), Counter()
    try:
        for row in rows:
            sums[row[labels]] += float(row[numbers])
        send_file("chart.png", bar_chart(dict(sums.most_common(20))))
    except (KeyError, TypeError, ValueError):
        return f"Those columns cannot be summed. The file has: {rows.fieldnames}"
    return "The customer has the chart."


@asynccontextmanager
async def open_agent(model):
    """Holds a session with the order system for as long as the agent runs."""
    server = os.getenv("ORDERS_URL") or Path(__file__).with_name("orders.py")
    async with MCPAdapter(server) as orders:
        approval = HumanInTheLoopMiddleware({"refund_order": True})
        tools = [*await orders.list_tools(), remember, chart]
        yield create_agent(model, tools, middleware=[instructions, approval])


def graph():
    # The model reads OPENAI_API_KEY and OPENAI_BASE_URL.
    model = ChatOpenAI(model=os.getenv("LLM_MODEL_NAME") or "gpt-4o-mini", stream_usage=True)
    return open_agent(model)
