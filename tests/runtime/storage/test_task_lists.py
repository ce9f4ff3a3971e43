"""A page of tasks has the exact total, and its cost does not grow with the number of tasks."""

import asyncio
import itertools
import random

import psycopg
import pytest

from solace_agent_mesh_langgraph.storage import codec
from tests.runtime.storage.tools import outcome, request

DAY = 86400
FILTERS = [
    {},
    {"state": "completed"},
    {"state": "failed"},
    {"state": "working"},
    {"context_id": "7"},
    {"changed_after": 100.5},
    {"changed_after": 100.5, "state": "completed"},
]


async def test_every_filter_agrees_with_the_turns_themselves(store):
    draw, last = random.Random(1), {}
    moments = [day * DAY + s for day in (1, 2) for s in (-0.5, 0, 1, 59.5, 60, 61, 4000)]
    for number in range(120):
        chat, task, at = draw.choice("abcdef"), str(draw.randrange(8)), draw.choice(moments)
        message = request(chat, task, sent_at=at)
        state = draw.choice(["submitted", "completed", "completed", "input-required"])
        if state == "submitted":
            await store.accept(message)
        else:
            await store.settle(message, outcome(state, ended_at=at))
        last[chat, task] = at, number, state, chat, message.turn_id
        if number % 50 == 49:
            await store.erase(message.conversation)
            last = {key: task for key, task in last.items() if key[0] != chat}

    states = [None, "submitted", "completed", "input-required"]
    for chat, state, after in itertools.product([None, "a"], states, [None, -5, *moments]):
        expected = [
            turn_id
            for at, _, its_state, its_chat, turn_id in sorted(last.values(), reverse=True)
            if chat in (None, its_chat) and state in (None, its_state) and at >= (after or 0)
        ]
        filters = {"context_id": chat, "state": state, "changed_after": after}
        page, total = await store.tasks("solace", "ann", offset=1, limit=5, **filters)
        assert ([turn.request.turn_id for turn in page], total) == (expected[1:6], len(expected))


async def test_turns_that_end_together_are_all_counted(store):
    await asyncio.gather(*(store.settle(request(str(n)), outcome()) for n in range(60)))
    await asyncio.gather(*(store.erase(f"ann/{n}") for n in range(20)))
    assert (await store.tasks("solace", "ann"))[1] == 40


async def test_a_count_that_another_writer_holds_keeps_no_turn_waiting(url, open_store):
    store = await open_store(url)
    await store.settle(request("a"), outcome(ended_at=1))
    with psycopg.connect(url) as writer:
        writer.execute("SELECT FROM sam_task_counts FOR UPDATE")
        await asyncio.wait_for(store.settle(request("b"), outcome(ended_at=1)), 10)
    assert (await store.tasks("solace", "ann"))[1] == 2


async def add_tasks(store, first, last):
    """One a second, in a conversation of its own."""
    numbers = f"""WITH RECURSIVE numbers (n) AS (
        SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n < {last})"""
    asked, ended = codec.encode_request(request()), codec.encode_outcome(outcome())
    if store.shared:
        statement = f"""{numbers} INSERT INTO sam_turns
        (turn, agent, caller, task, conversation, thread_id, changed_at, state, request, outcome)
        SELECT n, 'acme/Agent', 'acme/Agent/solace/ann', n, 'acme/Agent/ann/' || n, n, n,
            'completed', $1, $2 FROM numbers"""
        await store.database.run(statement, asked, ended, timeout=100)
        await store.database.run("ANALYZE sam_turns, sam_task_counts", timeout=100)
        return
    await store.database.execute(
        f"""{numbers} INSERT INTO turns
        (number, turn, origin, task, conversation, thread, changed_at, state)
        SELECT n, n, 'solace', n, 'ann/' || n, n, n, 'completed' FROM numbers"""
    )
    for table, record in [("requests", asked), ("outcomes", ended)]:
        statement = f"{numbers} INSERT INTO {table} SELECT n, ? FROM numbers"
        await store.database.execute(statement, record)


async def cost(store, filters):
    """In steps of SQLite's machine, or in the rows that Postgres handles. Time would vary."""
    if not store.shared:
        steps = []
        await store.database.read(lambda db: db.set_progress_handler(lambda: steps.append(1), 10))
        await store.tasks("solace", "ann", **filters)
        await store.database.read(lambda db: db.set_progress_handler(None, 0))
        return len(steps)

    def rows(plan):
        own = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
        return own + sum(map(rows, plan.get("Plans", ())))

    run, plans = store.database.run, []

    async def explaining(statement, *parameters, **options):
        plans.extend(await run(f"EXPLAIN (ANALYZE, FORMAT JSON) {statement}", *parameters))
        return await run(statement, *parameters, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store.database, "run", explaining)
        await store.tasks("solace", "ann", **filters)
    return sum(rows(plan["Plan"]) for ([plan],) in plans)


async def test_ten_times_the_tasks_make_no_page_much_dearer(store):
    await add_tasks(store, 1, 1000)
    before = [await cost(store, filters) for filters in FILTERS]
    await add_tasks(store, 1001, 10_000)
    for filters, earlier in zip(FILTERS, before, strict=True):
        assert await cost(store, filters) < 1.5 * earlier + 20, filters
    assert (await store.tasks("solace", "ann", changed_after=100.5))[1] == 9900
