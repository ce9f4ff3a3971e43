"""Google's ADK as a server and as a client. It runs in an environment of its own.

Prints its port, then what `RemoteA2aAgent` makes of the agent whose card's URL it is given.
"""

import asyncio
import json
import socket
import sys

import uvicorn
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import LlmAgent
from google.adk.agents.remote_a2a_agent import RemoteA2aAgent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.adk.tools import FunctionTool
from google.genai.types import Content, FunctionCall, FunctionResponse, Part


def find(order: int) -> str:
    """Finds an order."""
    return f"order {order} has shipped"


def refund(order: int) -> str:
    """Refunds an order."""
    return f"order {order} is refunded"


class Model(BaseLlm):
    model: str = "obedient"

    async def generate_content_async(self, llm_request, stream=False):
        last = llm_request.contents[-1].parts[0]
        if last.function_response:
            parts = [Part(text=str(*last.function_response.response.values()))]
        elif last.text in ("find", "refund"):
            parts = [Part(function_call=FunctionCall(name=last.text, args={"order": 17}))]
        else:
            parts = [Part(text="Let me think.", thought=True), Part(text=f"heard {last.text}")]
        yield LlmResponse(content=Content(role="model", parts=parts))


async def converse(card, *messages):
    """What ADK keeps of each reply. A message that follows a question answers it."""
    runner = InMemoryRunner(RemoteA2aAgent("remote", card))
    session = await runner.session_service.create_session(app_name=runner.app_name, user_id="ann")
    kept, call = [], None
    for text in messages:
        answer = call and FunctionResponse(id=call.id, name=call.name, response={"result": text})
        part = Part(function_response=answer) if answer else Part(text=text)
        message, call = Content(role="user", parts=[part]), None
        kept.append([])
        async for event in runner.run_async(
            user_id="ann", session_id=session.id, new_message=message
        ):
            assert not event.error_message, event.error_message
            call = next(iter(event.get_function_calls()), call)
            if event.content and event.is_final_response():
                kept[-1] += [p.text for p in event.content.parts if p.text and not p.thought]
        kept[-1] += call.args.values() if call else []
    return kept


async def main(card, *messages):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    tools = [find, FunctionTool(refund, require_confirmation=True)]
    app = to_a2a(LlmAgent(name="clerk", model=Model(), tools=tools), host="127.0.0.1", port=port)
    print(json.dumps([port, await converse(card, *messages)]), flush=True)
    await uvicorn.Server(uvicorn.Config(app, log_level="warning")).serve([listener])


asyncio.run(main(*sys.argv[1:]))
