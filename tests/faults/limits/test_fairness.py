"""One user's flood leaves room for other users."""

import pytest

from solace_agent_mesh_langgraph.errors import Unavailable
from tests.bench.graphs import long_wait
from tests.support.deployment import Deployment, Listener, request
from tests.support.exchange import until


async def test_a_users_limit_leaves_slots_to_others():
    deployment = await Deployment.of(long_wait.compile(), max_concurrent=4, max_per_user=2)
    flood = [deployment.send("hi", context=str(n)) for n in range(10)]
    other = deployment.send("hi", user="bob")
    await until(lambda: other.is_running)
    assert [turn.is_running for turn in flood] == [True] * 2 + [False] * 8
    assert not deployment.engine.admission.is_full()
    await deployment.engine.drain(0)


async def test_over_http_a_full_replica_still_takes_a_crowded_out_user():
    service = (deployment := await Deployment.of(long_wait.compile(), max_concurrent=4)).service
    for n in range(4):
        await service.accept(request("hi", context=str(n)))
    for n in range(2):
        await service.accept(request("hi", context=str(n), user="bob"))
    for user in ("ada", "bob"):
        with pytest.raises(Unavailable, match="SAM_MAX_CONCURRENT_REQUESTS"):
            await service.accept(request("hi", context="more", user=user))
    await deployment.engine.drain(0)


async def test_a_request_that_expires_while_it_waits_here_is_not_run():
    service = (deployment := await Deployment.of(long_wait.compile(), max_concurrent=1)).service
    deployment.send("first")
    late = service.submit(request("second", "other"), Listener(), ttl_ms=500)
    await late.finished
    assert late.attempt == 0 and "expired" in late.outcome.content.text
    await deployment.engine.drain(0)
