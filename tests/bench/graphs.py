"""The graphs that are measured. Each is a builder, so that every contender compiles its own."""

import asyncio
import os

from langchain_core.messages import AIMessage, AIMessageChunk
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send

TOKEN_SECONDS = 0.005
WAIT_SECONDS = 0.2
LONG_WAIT_SECONDS = 1


def one_node(node):
    return StateGraph(MessagesState).add_node("node", node).add_edge(START, "node")


async def _echo(state):
    content = state["messages"][-1].content
    return {"messages": [AIMessage(content if isinstance(content, str) else content[0]["text"])]}


def _after(seconds):
    async def wait(state):
        await asyncio.sleep(seconds)
        return await _echo(state)

    return wait


async def _chat(state):
    return {"messages": [AIMessage(os.urandom(1000).hex())]}


chat = one_node(_chat)
echo = one_node(_echo)
wait = one_node(_after(WAIT_SECONDS))
long_wait = one_node(_after(LONG_WAIT_SECONDS))


def tokens():
    """Streams as many tokens as the message says, 5 ms apart."""
    from langchain_core.language_models import BaseChatModel
    from langchain_core.outputs import ChatGenerationChunk

    class Model(BaseChatModel):
        _llm_type = property(lambda _: "tokens")

        def _generate(self, *_, **__):
            raise NotImplementedError("only streaming is measured")

        async def _astream(self, messages, *_, **__):
            for _ in range(int(messages[-1].text)):
                await asyncio.sleep(TOKEN_SECONDS)
                yield ChatGenerationChunk(message=AIMessageChunk("tok "))

    model = Model()

    async def speak(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    return one_node(speak)


def fan_out():
    """Calls a model as many times as the message says, all in one step."""
    from langchain_core.language_models.fake_chat_models import ParrotFakeChatModel

    class Model(ParrotFakeChatModel):
        async def _agenerate(self, messages, *_, **__):
            return self._generate([AIMessage("noted")])

    model = Model()

    async def work(number):
        await model.ainvoke(str(number))

    async def finish(state):
        return {"messages": [AIMessage("done")]}

    def spread(state):
        return [Send("work", number) for number in range(int(state["messages"][-1].text))]

    builder = StateGraph(MessagesState).add_sequence([work, finish])
    return builder.add_conditional_edges(START, spread, ["work"])


def tool_loop():
    """Reads as many pages of 4 KB as the message says, one for each call of the model."""
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.outputs import ChatGeneration, ChatResult

    class Model(BaseChatModel):
        _llm_type = property(lambda _: "reader")

        def bind_tools(self, *_, **__):
            return self

        def _generate(self, messages, *_, **__):
            read = len(messages) // 2
            call = {"name": "page", "args": {"number": read}, "id": str(read)}
            done = read == int(messages[0].text)
            said = AIMessage("done") if done else AIMessage("", tool_calls=[call])
            return ChatResult(generations=[ChatGeneration(message=said)])

    def page(number: int):
        """Reads a page."""
        return os.urandom(2000).hex()

    return create_agent(Model(), [page]).builder
