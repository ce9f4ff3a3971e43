"""Who gets in with a token from an OIDC provider, and with which rights."""

import pytest

from solace_agent_mesh_langgraph.auth.oidc import NotAllowed, OidcVerifier
from solace_agent_mesh_langgraph.auth.tokens import InvalidToken
from solace_agent_mesh_langgraph.settings.http import HttpSettings
from tests.support.http import HttpAgent, HttpCaller
from tests.support.signing import oidc_provider

VERIFIED = {"email": "Ada@Example.com", "email_verified": True}
COGNITO = {"aud": None, "client_id": "tester", "token_use": "access"}


@pytest.fixture(scope="module")
def provider():
    with oidc_provider() as provider:
        yield provider


def settings(provider, allow):
    issuer = {"SAM_HTTP_OIDC_ISSUER": provider.url, "SAM_HTTP_OIDC_AUDIENCE": "tester"}
    return issuer | {"SAM_HTTP_OIDC_ALLOW": allow}


async def verify(provider, claims, allow=""):
    http = HttpSettings.from_env(settings(provider, allow))
    verifier = OidcVerifier(http.issuer, http.audiences, http.allowed)
    return await verifier.verify(provider.token(**claims))


@pytest.mark.parametrize(
    ("allow", "claims"),
    [
        ("*", {}),
        ("bo, ada", {}),
        ("ada@example.com", VERIFIED),
        ("@EXAMPLE.com", VERIFIED),
        ("example.com", VERIFIED | {"email_verified": "true"}),
        ("role:Billing Admin", {"roles": ["Billing Admin"]}),
        ("clerk", {"realm_access": {"roles": ["clerk"]}}),
        ("role:clerk", COGNITO | {"cognito:groups": ["clerk"]}),
    ],
)
async def test_the_list_admits_subjects_addresses_domains_and_roles(provider, allow, claims):
    assert (await verify(provider, claims, allow)).subject == "ada"


@pytest.mark.parametrize(
    ("allow", "claims"),
    [
        ("Ada, ad, @", {}),
        *(
            ("ada@example.com, @example.com, example.com", VERIFIED | {"email_verified": verified})
            for verified in (None, False, "false")
        ),
        *(
            ("@example.com, example.com", VERIFIED | {"email": email})
            for email in ("a@notexample.com", "a@example.com.evil", '"a@example.com"@evil.org')
        ),
        ("Billing Admin", {"roles": ["Admin"]}),
        *(
            ("role:clerk, @example.com", {"sub": s})
            for s in ("clerk", "role:clerk", "@example.com")
        ),
    ],
)
async def test_it_admits_nobody_who_only_resembles_them(provider, allow, claims):
    with pytest.raises(NotAllowed):
        await verify(provider, claims, allow)


async def test_a_user_who_is_not_listed_gets_403(provider):
    with HttpAgent(**settings(provider, "ada")) as agent:
        for user, status in [("ada", 200), ("eve", 403)]:
            async with HttpCaller(agent.url, provider.token(user)) as caller:
                assert (await caller.ask("hi")).response.status_code == status
        assert "does not admit the subject 'eve'" in agent.log


@pytest.mark.parametrize(
    "change", [{"client_id": "other"}, {"token_use": "id"}, {"token_use": None}, {"aud": "other"}]
)
async def test_only_cognitos_access_token_is_known_by_its_client(provider, change):
    with pytest.raises(InvalidToken, match="audience"):
        await verify(provider, COGNITO | change)


@pytest.mark.parametrize(
    ("claims", "scopes"),
    [
        (COGNITO, ["openid", "chat"]),
        ({"scope": None, "roles": ["billing"]}, ["billing"]),
        ({"scope": None, "scp": "read", "roles": ["billing"]}, ["read"]),
        ({"scope": "", "roles": ["billing"]}, []),
    ],
)
async def test_roles_are_the_scopes_of_a_token_that_has_none(provider, claims, scopes):
    assert (await verify(provider, claims)).scopes == scopes
