"""Settings and handlers that are refused at start, and the forms that handlers can take."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest
from fastapi import Depends, HTTPException
from langgraph_sdk import Auth

from solace_agent_mesh_langgraph.auth.handlers import AuthHandlers, matches
from solace_agent_mesh_langgraph.auth.oidc import KeysUnavailable, OidcVerifier
from solace_agent_mesh_langgraph.auth.user import AccessDenied
from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.peers import oauth_token
from solace_agent_mesh_langgraph.settings.config import Config
from tests.runtime.cli.commands import command
from tests.support.signing import oidc_provider

AUDIENCE = {"SAM_HTTP_OIDC_AUDIENCE": "agent"}


@pytest.mark.parametrize(
    ("environ", "says"),
    [
        (AUDIENCE, "go together"),
        ({"SAM_HTTP_OIDC_ISSUER": "https://login.example"}, "go together"),
        ({"SAM_HTTP_OIDC_ISSUER": "http://login.example", **AUDIENCE}, "only for loopback"),
        ({"SAM_HTTP_OIDC_ISSUER": "login.example", **AUDIENCE}, "such as https://"),
        ({"SAM_HTTP_OIDC_ALLOW": "ada"}, "needs SAM_HTTP_OIDC_ISSUER"),
        ({"SAM_HTTP_OIDC_ALLOW": ", ,"}, "give a list"),
        ({"SAM_HTTP_USER": "auth:ada"}, "a user who signs in"),
        ({"SAM_TRUSTED_GATEWAYS": "web"}, "needs TRUST_MANAGER_ENABLED"),
        ({"TRUST_MANAGER_ENABLED": "ture"}, "TRUST_MANAGER_ENABLED='ture'"),
    ],
)
def test_settings_that_would_prove_nothing_are_refused(environ, says):
    with pytest.raises(SetupError, match=says):
        Config.from_env(environ)


def test_a_secret_is_not_sent_in_the_clear(monkeypatch):
    monkeypatch.setenv("PAY_TOKEN_URL", "http://login.example/token")
    with pytest.raises(SetupError, match="only for loopback"):
        oauth_token("PAY")


@pytest.mark.parametrize(
    "change", [{"issuer": "https://other.example"}, {"jwks_uri": "ftp://127.0.0.1/keys"}]
)
async def test_a_provider_that_points_elsewhere_is_not_believed(change, caplog):
    with oidc_provider() as provider:
        provider.document |= change
        with pytest.raises(KeysUnavailable):
            await OidcVerifier(provider.url, ("tester",)).verify(provider.token())
    assert "/keys" not in provider.requests
    assert "calls itself" in caplog.text or "is not HTTPS" in caplog.text


def test_a_project_with_auth_may_listen_on_any_address():
    folder = Path(__file__).parent / "agents/project"
    checked = command("check", folder, SAM_TRANSPORTS="http", SAM_HTTP_HOST="0.0.0.0")
    assert "has no problems" in checked.stdout


async def test_with_nothing_to_verify_nothing_is_loaded_for_it(site, mesh):
    agent = site.start(PYTHONPROFILEIMPORTTIME=1)
    await mesh.ask("hi")
    loaded = {line.rpartition("|")[2].strip() for line in agent.log.splitlines()}
    ours = {name.partition(".")[2] for name in loaded if name.startswith("solace_agent_mesh")}
    assert "mesh.dispatch" in ours
    assert not {"jwt", "cryptography"} & loaded
    assert not {"mesh.trust", "auth.tokens", "auth.oidc", "auth.handlers"} & ours


def auth_with(authenticate=lambda: "ada"):
    auth = Auth()
    auth.authenticate(authenticate)
    return auth


def test_a_handler_that_would_not_run_stops_the_start_unless_it_is_skipped():
    auth = auth_with()
    for register in (auth.on.crons, auth.on.assistants.create, auth.on.threads.delete, auth.on):

        async def handler(ctx, value): ...

        register(handler)
    with pytest.raises(SetupError, match=r"SKIP=assistants\.create,crons,threads\.delete\.$"):
        AuthHandlers(auth, ())
    assert AuthHandlers(auth, ("assistants", "crons", "threads.delete")).guards_threads


def injected(authorization: Annotated[str, Depends(str)]): ...


@pytest.mark.parametrize(
    ("auth", "says"),
    [
        (object(), "Name a langgraph_sdk.Auth"),
        (Auth(), "no @auth.authenticate"),
        (auth_with(lambda token: token), "parameter 'token'"),
        (auth_with(injected), "no FastAPI dependency"),
    ],
)
def test_an_auth_that_cannot_be_run_is_refused(auth, says):
    with pytest.raises(SetupError, match=says):
        AuthHandlers(auth, ())


@dataclass
class Employee:
    identity: str
    permissions: tuple
    key: str

    @property
    def initial(self):
        return self.identity[0]


@pytest.mark.parametrize(
    ("result", "permissions"),
    [
        ("ada", []),
        ({"identity": "ada", "permissions": ["read"], "key": "pr1v4te"}, ["read"]),
        ((["read"], {"identity": "ada", "display_name": None}), ["read"]),
        (Employee("ada", ("read",), "pr1v4te"), ["read"]),
    ],
)
async def test_what_authenticate_can_return(result, permissions):
    async def authenticate():
        return result

    user = await AuthHandlers(auth_with(authenticate), ()).authenticate({})
    assert (user.identity, user.display_name, user.permissions) == ("ada", "ada", permissions)
    assert isinstance(user, Auth.types.BaseUser) and "pr1v4te" not in repr(user)
    assert getattr(user, "initial", None) == getattr(result, "initial", None)


@pytest.mark.parametrize("result", [None, "", False, True, {}, {"name": "ada"}])
async def test_a_result_that_names_nobody_lets_nobody_in(result):
    with pytest.raises(TypeError, match="must return a user"):
        await AuthHandlers(auth_with(lambda: result), ()).authenticate({})


async def test_a_web_frameworks_own_exception_refuses_too():
    def authenticate():
        raise HTTPException(429, "Slow down")

    with pytest.raises(AccessDenied, match="Slow down") as refusal:
        await AuthHandlers(auth_with(authenticate), ()).authenticate({})
    assert refusal.value.status == 429


@pytest.mark.parametrize(
    ("wanted", "passes"),
    [
        ({}, True),
        ({"owner": "ada", "teams": {"$contains": "red"}}, True),
        ({"owner": "ada", "absent": None}, False),
        ({"teams": {"$contains": ["red", "green"]}}, False),
        ({"owner": {"$contains": "a"}}, False),
        ({"owner": {"$ne": "eve"}}, False),
        ({"$or": [{"owner": "eve"}, {"owner": {"$eq": "ada"}}]}, True),
    ],
)
def test_filters(wanted, passes):
    assert matches({"owner": "ada", "teams": ["red", "blue"]}, wanted) is passes
