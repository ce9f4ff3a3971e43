import asyncio
import random
from dataclasses import dataclass

import pytest

from solace_agent_mesh_langgraph.engine.admission import container_limit
from solace_agent_mesh_langgraph.engine.quota import Quota


@dataclass(eq=False)
class Holder:
    user_id: str = "ada"
    call_depth: int = 0
    waits_for_peer: bool = False


async def asking(quota, holder, amount=1):
    task = asyncio.create_task(quota.take(holder, amount))
    await asyncio.sleep(0)
    return task


async def granted(*tasks):
    await asyncio.sleep(0.01)
    return [task.done() for task in tasks]


async def test_users_take_turns_and_each_keeps_its_order():
    quota, order = Quota(1), []

    async def run(name):
        await quota.take(holder := Holder(name[0]))
        order.append(name)
        await asyncio.sleep(0)
        quota.give_back(holder)

    await asyncio.gather(*map(run, ["a1", "a2", "a3", "a4", "b1", "b2", "c1"]))
    assert order == ["a1", "a2", "b1", "c1", "a3", "b2", "a4"]


async def test_a_large_request_runs_alone_and_small_ones_do_not_starve_it():
    quota, first, large = Quota(10), Holder(), Holder()
    await quota.take(first, 4)
    waiting = [await asking(quota, large, 25), await asking(quota, Holder(), 4)]
    assert await granted(*waiting) == [False, False]
    quota.give_back(first)
    assert await granted(*waiting) == [True, False]
    quota.give_back(large)
    assert await granted(*waiting) == [True, True]


async def test_one_possible_callee_at_each_depth_passes_the_limit():
    quota, caller = Quota(1), Holder()
    await quota.take(caller)
    waiting = [await asking(quota, Holder(call_depth=depth)) for depth in (0, 1, 1)]
    assert await granted(*waiting) == [False, False, False]
    caller.waits_for_peer = True
    quota.serve()
    assert await granted(*waiting) == [False, True, False]


@pytest.mark.parametrize("seed", range(5))
async def test_cancels_at_any_moment_leak_nothing_and_the_limit_holds(seed):
    draw, quota, held = random.Random(seed), Quota(10), []

    async def run():
        holder, amount = Holder(draw.choice("abc")), draw.randint(1, 12)
        await quota.take(holder, amount)
        held.append(amount)
        try:
            assert sum(held) <= 10 or len(held) == 1
            for _ in range(draw.randrange(4)):
                await asyncio.sleep(0)
        finally:
            held.remove(amount)
            quota.give_back(holder)

    tasks = [asyncio.create_task(run()) for _ in range(200)]
    for _ in range(300):
        await asyncio.sleep(0)
        draw.choice([task for task in tasks if not task.done()][:6] or tasks).cancel()
    await asyncio.wait(tasks, timeout=5)
    assert all(task.cancelled() or task.result() is None for task in tasks)
    assert quota.is_idle


@pytest.mark.parametrize(
    ("cgroup", "files", "limit"),
    [
        ("0::/", {"memory.max": "536870912"}, 2**29),
        ("0::/", {"memory.max": "max"}, None),
        ("0::/pod/box", {"pod/memory.max": "900", "pod/box/memory.max": "max"}, 900),
        ("4:memory:/docker/abc\n1:cpu:/", {"memory/memory.limit_in_bytes": "700"}, 700),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, None),
        (None, {}, None),
    ],
)
def test_the_containers_limit_is_found_in_both_versions_of_cgroups(tmp_path, cgroup, files, limit):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | ({"proc/self/cgroup": cgroup} if cgroup else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert container_limit(tmp_path) == limit
