"""Token sources by themselves. The tests of `mesh/solace` log in to a broker with them."""

import asyncio

import pytest

from solace_agent_mesh_langgraph.auth.oauth import TokenEndpoint
from solace_agent_mesh_langgraph.errors import SetupError
from tests.support.token_server import token_server


@pytest.fixture
def issuer():
    with token_server("first") as server:
        yield server


@pytest.fixture
def tokens(issuer):
    return TokenEndpoint("PEER_", issuer.url, client_id="agent", client_secret="secret")


async def test_callers_share_one_request_and_its_token(issuer, tokens):
    impatient, *others = (asyncio.create_task(tokens.current()) for _ in range(20))
    await asyncio.sleep(0)
    impatient.cancel()
    assert set(await asyncio.gather(*others)) == {"first"}

    issuer.answer["access_token"] = "second"
    assert (await tokens.current(), len(issuer.requests)) == ("first", 1)
    assert (await tokens.renew(), await tokens.current()) == ("second", "second")


async def test_a_token_that_has_not_expired_outlives_its_issuer(issuer, tokens):
    await tokens.current()
    issuer.status, tokens.renew_at = 503, 0
    assert (await tokens.current(), len(issuer.requests)) == ("first", 2)


async def test_an_expired_token_is_not_used(issuer, tokens):
    issuer.answer["expires_in"] = 1e-9
    await tokens.current()
    issuer.status = 503
    with pytest.raises(SetupError, match=r"PEER_TOKEN_URL .* answered 503"):
        await tokens.current()
