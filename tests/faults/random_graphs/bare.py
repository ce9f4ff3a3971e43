"""Draws a conversation with the bare graph on `InMemorySaver`, and notes what each turn gave."""

from dataclasses import dataclass, field
from random import Random

from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END
from langgraph.types import Command

from solace_agent_mesh_langgraph.tasks import Content, Request

from .graphs import Generator, Planned, Watcher, digest

MAIN = "main"  # the conversation's own thread. Any other is a delegated task's.
RECURSION_LIMIT = 200


@dataclass
class Turn:
    number: int
    release: int
    thread: str
    answers: dict[str, str]  # by question. With none it is a new request, which drops those open.
    holds_next: bool = False  # whether it waits in its first node while the next turn runs
    expected: dict = field(default_factory=dict)

    def request(self, ids=None):
        """`ids` are those of the open questions, by their text."""
        answers = (
            {ids[question]: answer for question, answer in self.answers.items()} if ids else {}
        )
        return Request(
            f"task {self.number}",
            "chat",
            "message",
            "ada",
            Content(data=[answers]) if answers else Content(f"request {self.number}"),
            "test",
            metadata={"answersQuestions": list(answers)},
            delegator=None if self.thread == MAIN else self.thread,
        )


class Runs(Watcher):
    def __init__(self):
        self.keys = set()

    def began(self, key):
        self.keys.add(key)


def build(seed, release, watcher):
    generator = Generator(seed, release, watcher)
    return generator.graph().with_config(recursion_limit=RECURSION_LIMIT), generator.features


async def state_of(graph, thread):
    """A digest for each key, so that a difference says where it is."""
    values = (await graph.aget_state({"configurable": {"thread_id": thread}})).values
    return {k: digest(v) for k, v in values.items()} if type(values) is dict else digest(values)


async def converse(seed, length):
    """Gives the turns, the keys of the nodes' runs, and the features that they had."""
    draw, saver, runs = Random(f"turns {seed}"), InMemorySaver(), Runs()
    turns, features, asked, release = [], set(), {}, 0  # `asked` has each thread's open questions
    for number in range(length):
        is_held = bool(turns) and turns[-1].holds_next
        if turns and not (asked or is_held) and draw.random() < 0.2:
            release += 1
            features.add("changed graph")
        graph, its_features = build(seed, release, runs)
        graph, features = graph.copy({"checkpointer": saver}), features | its_features
        thread = MAIN if is_held else draw.choice([MAIN, MAIN, MAIN, f"peer {number}", *asked])
        questions = asked.pop(thread, {})
        config = {"configurable": {"thread_id": thread}}
        if questions and thread == MAIN and draw.random() < 0.2:
            features.add("dropped question")
            await graph.aupdate_state(config, None, as_node=END)
            questions = {}
        some = draw.sample(sorted(questions), draw.randint(1, len(questions))) if questions else []
        turn = Turn(number, release, thread, dict.fromkeys(some, f"reply {number}"))
        turn.holds_next = (
            thread != MAIN and not some and number + 1 < length and draw.random() < 0.5
        )
        if some:
            given = Command(resume={questions[each]: turn.answers[each] for each in some})
        else:
            given = await first_input(graph, turn, "entrypoint" in features)
        turn.expected, questions = await run(graph, given, config)
        asked |= {thread: questions} if questions else {}
        if not turn.holds_next:
            turn.expected["conversation"] = await state_of(graph, MAIN)
        features |= {turn.expected["outcome"]} | ({"delegated"} if thread != MAIN else set())
        features |= {"turns at once"} if is_held else set()
        turns.append(turn)
    return turns, runs.keys, features


async def first_input(graph, turn, takes_text):
    request = turn.request()
    if takes_text:
        return request.content.text
    messages = [HumanMessage(request.content.text, id=request.turn_id)]
    if turn.thread != MAIN:  # a delegated task starts with a copy of the conversation's messages
        state = await graph.aget_state({"configurable": {"thread_id": MAIN}})
        messages[:0] = state.values.get("messages", [])
    return {"messages": messages}


async def run(graph, given, config):
    """Gives the outcome, and the ids of the open questions."""
    try:
        result = await graph.ainvoke(given, config, durability="sync")
    except Planned as ending:
        await graph.aupdate_state(config, None, as_node=END)  # the runtime drops the open steps
        return {"outcome": str(ending)}, {}
    if isinstance(result, str):
        return {"outcome": "completed", "said": result}, {}
    if questions := {each.value: each.id for each in result.get("__interrupt__", ())}:
        return {"outcome": "input-required", "said": sorted(questions)}, questions
    return {"outcome": "completed", "said": result["messages"][-1].text}, {}
