"""A graph on the engine, in this process and with no transport."""

import uuid

from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from solace_agent_mesh_langgraph.agent.loading import build_agent
from solace_agent_mesh_langgraph.engine.channel import Delta, ReplyChannel
from solace_agent_mesh_langgraph.engine.lifecycle import Engine
from solace_agent_mesh_langgraph.graph.executor import GraphExecutor
from solace_agent_mesh_langgraph.settings.serving import EngineSettings
from solace_agent_mesh_langgraph.settings.storage import StorageSettings
from solace_agent_mesh_langgraph.storage import make_storage
from solace_agent_mesh_langgraph.tasks import Content, Request

OPENED = []  # the storages that are closed after each test


class OwnSaver(InMemorySaver):
    """A checkpointer that the runtime keeps, as it does any but `InMemorySaver` itself."""


class Listener(ReplyChannel):
    streams = resumable = True
    heard = ""
    delivered = answered = None

    def emit(self, event):
        self.heard += event.text if isinstance(event, Delta) else ""

    async def deliver(self, outcome, *, repeated):
        self.delivered = outcome

    def close(self, *, answered):
        self.answered = answered


def request(said, context="chat", user="ada", **fields):
    content = {str: Content(said), dict: Content(data=[said]), Content: said}[type(said)]
    return Request(uuid.uuid4().hex, context, "m", user, content, "test", **fields)


class Deployment:
    """Two deployments that are given one storage stand for a release and the next."""

    @classmethod
    async def of(cls, graph, storage=None, context=None, artifacts=None, options=None, **settings):
        self, settings = cls(), EngineSettings(**{"show_errors": True} | settings)
        self.storage = storage or make_storage(StorageSettings(), "A", "ns")
        if not storage:
            await self.storage.open()
            OPENED.append(self.storage)
        card = {"name": "A", "description": "d"}
        self.agent = agent = await build_agent(graph, card, "ns", context, **(options or {}))
        executor = GraphExecutor(agent, self.storage, settings, "ns", artifacts)
        self.engine = Engine(self.storage, executor, settings)
        self.service = self.engine.service
        return self

    def send(self, said, channel=None, **fields):
        sent = said if isinstance(said, Request) else request(said, **fields)
        return self.service.submit(sent, channel or Listener())

    async def ask(self, said, channel=None, **fields):
        """Gives the outcome, and leaves the text that was streamed in `streamed`."""
        turn = self.send(said, channel, **fields)
        await turn.finished
        self.streamed = turn.channel.heard
        return turn.channel.delivered


def chain(*nodes, state=MessagesState, **options):
    """The nodes in a row. Each is a function, or a pair of a name and a function or graph."""
    first = nodes[0][0] if isinstance(nodes[0], tuple) else nodes[0].__name__
    return StateGraph(state, **options).add_sequence(nodes).add_edge(START, first)


def say(text):
    return {"messages": [AIMessage(text)]}
