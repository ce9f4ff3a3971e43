"""An agent that asks for a protection gets it, or does not start."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from solace_agent_mesh_langgraph.agent.loading import build_agent
from solace_agent_mesh_langgraph.agent.project import Project
from solace_agent_mesh_langgraph.app.runtime import Runtime
from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.settings.config import Config
from tests.runtime.cli.commands import command
from tests.support.deployment import OwnSaver, chain, say

AGENT = Path(__file__).parent / "agents"
SCOPED = json.loads((AGENT / "agent_card.json").read_text())
PLAIN = {"name": "Tester", "description": "d"}
BOTH, TRUST = {"SAM_TRANSPORTS": "solace,http"}, {"TRUST_MANAGER_ENABLED": "true"}
GOOGLE = "https://accounts.google.com"
KEY = {"LANGGRAPH_AES_KEY": "0123456789abcdef"}


def oidc(issuer="https://login.example.com"):
    named = {"SAM_HTTP_OIDC_ISSUER": issuer, "SAM_HTTP_OIDC_AUDIENCE": "agent"}
    return named | {"SAM_TRANSPORTS": "http"}


async def refusal(environ, card=PLAIN, checkpointer=None, **project):
    graph = chain(("greet", lambda _: say("hi"))).compile(checkpointer=checkpointer)
    agent = replace(await build_agent(graph, card, "ns"), project=Project(other_keys=project))
    try:
        Runtime([agent], Config.from_env(environ), hosted=True)
    except SetupError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("environ", "says"),
    [
        ({}, "on the mesh"),
        (oidc() | BOTH, "on the mesh"),
        ({"SAM_TRANSPORTS": "http", "SAM_HTTP_TOKEN": "t"}, "over HTTP"),
        (TRUST | BOTH, "over HTTP"),
    ],
)
async def test_each_transport_must_prove_the_scopes_that_the_card_requires(environ, says):
    assert f"requires scopes, which nothing proves {says}" in await refusal(environ, SCOPED)
    assert not await refusal(environ | oidc() | BOTH | TRUST, SCOPED)


@pytest.mark.parametrize(
    "issuer",
    [
        GOOGLE,
        "https://Accounts.Google.com:443/",
        "https://login.microsoftonline.com/tenant/v2.0",
        "https://sts.windows.net/tenant/",
        "https://token.actions.githubusercontent.com",
        "https://oidc.eks.eu-west-1.amazonaws.com/id/1",
    ],
)
async def test_an_issuer_that_gives_any_audience_needs_a_list_or_scopes(issuer):
    assert "SAM_HTTP_OIDC_ALLOW" in await refusal(oidc(issuer))
    assert not await refusal(oidc(issuer) | {"SAM_HTTP_OIDC_ALLOW": "@example.com"})
    assert not await refusal(oidc(issuer), SCOPED)


@pytest.mark.parametrize(
    ("environ", "asks", "says"),
    [
        (KEY, {}, "LANGGRAPH_AES_KEY"),
        ({}, {"encryption": {"path": "./keys.py:encryption"}}, '"encryption"'),
        *(
            ({}, {"checkpointer": saver(serde=EncryptedSerializer(None))}, "EncryptedSerializer")
            for saver in (InMemorySaver, OwnSaver)
        ),
    ],
)
async def test_a_wish_for_encryption_is_not_ignored(environ, asks, says):
    refused = await refusal(environ, **asks)
    assert says in refused and "SAM_ALLOW_UNENCRYPTED" in refused and "0123" not in refused
    assert not await refusal(environ | {"SAM_ALLOW_UNENCRYPTED": "true"}, **asks)


def test_check_reports_them_and_dev_needs_none_of_them():
    checked = command("check", AGENT, **KEY)
    assert checked.returncode == 1
    assert "requires scopes" in checked.stderr and "asks for encryption" in checked.stderr
    assert command("dev", AGENT, stdin="echo hi", **KEY).stdout == "hi\n"
