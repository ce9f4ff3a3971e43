"""Seeded graphs. All that a node does follows from its name and its input, so two runs agree."""

import asyncio
import operator
from dataclasses import dataclass, replace
from functools import reduce
from hashlib import sha256
from itertools import count
from random import Random
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage
from langgraph import channels
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Send, interrupt

IS_OLDEST = not hasattr(channels, "DeltaChannel")  # whether this is LangGraph 1.0
if not IS_OLDEST:
    from langgraph.channels.transcript import TranscriptChannel

DEEPEST = 2
HUGE = 2_200_000  # bytes, which are stored in several transactions


class Planned(Exception):
    """A node's failure."""


class Watcher:
    """Is told what the nodes do. A `key` stands for one node with one input."""

    def began(self, key):
        pass

    def ended(self, key):
        pass

    async def arrived(self):
        """A turn has reached the graph's first node."""

    async def cancel(self):
        raise Planned("canceled")


def digest(value):
    def plain(value):
        if isinstance(value, BaseMessage):
            return value.type, value.id, value.content
        if isinstance(value, dict):
            return {key: plain(each) for key, each in sorted(value.items())}
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    return sha256(repr(plain(value)).encode()).hexdigest()[:12]


def text(draw):
    """Short, or one of a few long ones: so that chunks are shared, dropped and needed again."""
    if draw.random() < 0.5:
        return draw.randbytes(8).hex()
    return Random(draw.randrange(4)).randbytes(draw.choice([700, 3000, 20_000])).hex()


def large_value(draw):
    if draw.random() < 0.03:
        return [Random(n).randbytes(HUGE // 100) for n in range(draw.randrange(3), 103)]
    return draw.choice([text(draw), text(draw).encode(), [text(draw) for _ in range(12)], None])


def message_edits(draw, key, held, is_alone):
    edits, roll = [], draw.random()
    if held and roll < 0.15:
        edits = [AIMessage(text(draw), id=draw.choice(held).id)]
    elif held and is_alone and roll < 0.3:
        edits = [RemoveMessage(draw.choice(held).id)]
    elif is_alone and roll < 0.33:
        edits = [RemoveMessage(REMOVE_ALL_MESSAGES)]
    return [*edits, AIMessage(text(draw), id=key)]


def channel(draw, kind, reducer):
    """The same values, however they are stored."""
    roll = 1 if IS_OLDEST else draw.random()
    if roll < 0.3:
        every = draw.choice([1, 2, 5, 20, 1000])

        def fold(held, writes):
            return reduce(reducer, writes, held)

        return Annotated[kind, channels.DeltaChannel(fold, snapshot_frequency=every)]
    if roll < 0.6 and reducer is add_messages:
        return Annotated[kind, TranscriptChannel(kind)]
    return Annotated[kind, reducer]


def merge(held, new):
    return held | new


@dataclass(frozen=True)
class Place:
    """Where a node stands, which limits what it may do."""

    depth: int = 0
    is_alone: bool = True  # in its own graph's step, so it may replace values
    is_only: bool = True  # in its parents' steps too, so a failure cuts no sibling short by chance
    is_sync: bool = False  # under a sync node

    @property
    def beside_others(self):
        return replace(self, is_alone=False, is_only=False)


class Generator:
    """A later `release` stores its keys in other channels, and may lack the key `notes`."""

    def __init__(self, seed, release, watcher):
        self.features = set()
        self._draw, self._watcher = Random(seed), watcher
        self._names = (f"n{number}" for number in count())
        draw = Random(f"{seed} {release}")
        keys = {
            "messages": channel(draw, list, add_messages),
            "facts": channel(draw, dict, merge),
            "log": channel(draw, list, operator.add),
            "notes": channel(draw, list, operator.add),
            "total": Annotated[int, operator.add],
            "large": Any,
        }
        if release and draw.random() < 0.4:
            del keys["notes"]
        self._state = TypedDict("State", keys)
        self._output = TypedDict("Output", {key: keys[key] for key in ("messages", "facts")})
        self._channels = {
            type(each).__name__
            for each in StateGraph(self._state).channels.values()
            if type(each).__name__ in ("DeltaChannel", "TranscriptChannel")
        }

    def graph(self):
        if self._draw.random() < 0.15:
            return self._entrypoint()
        self.features |= self._channels

        async def arrive(state):
            await self._watcher.arrived()
            return {"log": [digest(state)]}

        builder = StateGraph(self._state).add_node(arrive).add_edge(START, "arrive")
        last = self._stages(builder, "arrive", Place(), self._draw.randint(2, 4))
        builder.add_node("reply", lambda s: {"messages": [AIMessage(digest(s), id=digest(s))]})
        return builder.add_edge(last, "reply").compile()

    def _stages(self, builder, last, place, number):
        """Each stage goes on from the node `last`, and gives its own last node."""
        kinds = [self._step, self._branch, self._loop, self._send, self._command, self._join]
        for stage in self._draw.choices(kinds, k=number):
            self.features.add(stage.__name__.strip("_"))
            last = stage(builder, last, place)
        return last

    def _step(self, builder, last, place):
        builder.add_edge(last, node := self._node(builder, place))
        return node

    def _branch(self, builder, last, place):
        ways = [self._node(builder, place) for _ in range(2)]
        builder.add_conditional_edges(last, lambda state: Random(digest(state)).choice(ways), ways)
        return self._meet(builder, ways, place)

    def _loop(self, builder, last, place):
        body = self._step(builder, last, place)
        turn, out = self._plain(builder, place), self._plain(builder, place)
        builder.add_edge(body, turn)
        builder.add_conditional_edges(
            turn, lambda state: body if Random(digest(state)).random() < 0.4 else out, [body, out]
        )
        return out

    def _send(self, builder, last, place):
        worker = self._node(builder, place.beside_others)

        def fan_out(state):
            number = Random(digest(state)).randint(1, 3)
            return [Send(worker, state | {"log": [digest(state), n]}) for n in range(number)]

        builder.add_conditional_edges(last, fan_out, [worker])
        return self._meet(builder, [worker], place)

    def _command(self, builder, last, place):
        ways = [self._node(builder, place) for _ in range(2)]
        builder.add_edge(last, self._plain(builder, place, goto=ways))
        return self._meet(builder, ways, place)

    def _join(self, builder, last, place):
        """A short way and a long one, which meet at a barrier or in a deferred node."""
        short, long = (self._step(builder, last, place.beside_others) for _ in range(2))
        long = self._step(builder, long, place.beside_others)
        if self._draw.random() < 0.5:
            self.features.add("defer")
            return self._meet(builder, [short, long], place, defer=True)
        builder.add_edge([short, long], node := self._plain(builder, place))
        return node

    def _meet(self, builder, ways, place, **options):
        node = self._plain(builder, place, **options)
        for way in ways:
            builder.add_edge(way, node)
        return node

    def _node(self, builder, place):
        roll = self._draw.random() * (place.depth + 1)
        if place.depth == DEEPEST or roll > 0.3:
            return self._plain(builder, place)
        if roll < 0.15:
            return self._plain(builder, place, calls=True)
        self.features.add("subgraph")
        builder.add_node(name := next(self._names), self._subgraph(place))
        return name

    def _subgraph(self, place):
        remembers = place.is_only and self._draw.random() < 0.4
        self.features |= {"checkpointer=True"} if remembers else set()
        self.features |= {"nested subgraph"} if place.depth else set()
        inside = replace(place, depth=place.depth + 1, is_alone=True)
        builder = StateGraph(self._state, output_schema=self._output)
        builder.add_edge(START, first := self._plain(builder, inside))
        builder.add_edge(self._stages(builder, first, inside, 1), END)
        return builder.compile(checkpointer=remembers or None)

    def _plain(self, builder, place, *, calls=False, goto=(), **options):
        """A function, which may invoke a subgraph or run tasks before it writes."""
        name, is_sync = next(self._names), place.is_sync or self._draw.random() < 0.4
        self.features |= {"sync" if is_sync else "async"} | ({"invoke"} if calls else set())
        inner = calls and self._subgraph(replace(place, is_sync=is_sync))
        tasks = [self._task(place.beside_others, is_sync)] * 2 if self._draw.random() < 0.1 else []

        # After an answer, bare LangGraph would skip a subgraph that has a memory.
        may_ask = not (inner and inner.checkpointer)

        def finish(key, state, found):
            draw = Random(key)
            update = {"log": [digest([key, found])], "total": 1}
            if draw.random() < 0.6:
                update["messages"] = message_edits(draw, key, state["messages"], place.is_alone)
            if draw.random() < 0.4:
                update["facts"] = {f"{name} {draw.randrange(2)}": text(draw)}
            if draw.random() < 0.15:
                update["notes"] = [text(draw)]
            if draw.random() < 0.4 and place.is_alone:
                update["large"] = large_value(draw)
            self._watcher.ended(key)
            return Command(update=update, goto=draw.choice(goto)) if goto else update

        def sync_node(state):
            key, found = self._begin(name, state, place, may_ask)
            found += [inner.invoke(state | {"log": [key]})] if inner else []
            found += [each(f"{key} {n}").result() for n, each in enumerate(tasks)]
            return finish(key, state, found)

        async def async_node(state):
            key, found = self._begin(name, state, place, may_ask)
            if place.is_only and Random(f"cancel {key}").random() < 0.03:
                await self._watcher.cancel()
            found += [await inner.ainvoke(state | {"log": [key]})] if inner else []
            found += await asyncio.gather(*(each(f"{key} {n}") for n, each in enumerate(tasks)))
            return finish(key, state, found)

        node = sync_node if is_sync else async_node
        builder.add_node(name, node, destinations=tuple(goto) or None, **options)
        return name

    def _begin(self, name, given, place, may_ask):
        """May ask or fail. Gives the run's key, and the answers."""
        key = digest([name, given])
        self._watcher.began(key)
        draw = Random(f"begin {key}")
        questions = draw.choice([1, 1, 2]) if may_ask and draw.random() < 0.07 else 0
        answers = [interrupt(f"{key} {number}?") for number in range(questions)]
        if place.is_only and draw.random() < 0.03:
            raise Planned("failed")
        return key, answers

    def _task(self, place, is_sync):
        name = next(self._names)
        self.features.add("task")

        def run(given):
            key, answers = self._begin(name, given, place, may_ask=place.is_only)
            self._watcher.ended(key)
            return [key, answers, large_value(Random(key))]

        async def run_async(given):
            return run(given)

        return task(run if is_sync else run_async, name=name)

    def _entrypoint(self):
        self.features.add("entrypoint")
        steps = [
            [self._task(Place(is_only=width == 1), self._draw.random() < 0.5)] * width
            for width in self._draw.choices([1, 1, 3], k=4)
        ]
        inner = self._subgraph(Place())

        @entrypoint()
        async def main(said: str, *, previous=None):
            await self._watcher.arrived()
            found = [*(previous or [])[-4:], said]
            # With no write to an output key, LangGraph returns None, unless it has resumed.
            found.append(await inner.ainvoke({"log": [digest(found)], "facts": {"said": said}}))
            for tasks in steps:
                given = digest(found)
                found += await asyncio.gather(*(t(f"{given} {n}") for n, t in enumerate(tasks)))
            return entrypoint.final(value=digest(found), save=found)

        return main
