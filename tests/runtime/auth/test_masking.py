import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from solace_agent_mesh_langgraph.auth.masking import MASK, mask, mask_text

SECRET = "s3cr3tV4lue0123456789"


@pytest.mark.parametrize(
    "name",
    """password db_passwd clientSecret X-API-Key APIKey apikey AWS_SECRET_ACCESS_KEY refresh_token
    Authorization Set-Cookie privateKey connection_string credentials auth_uri
    code_verifier PGPASSWORD refreshtoken""".split(),
)
def test_a_value_is_masked_by_its_name(name):
    value = {"rows": [{name: "1234", "host": "db"}]}
    before = copy.deepcopy(value)
    assert mask(value, 1000) == {"rows": [{name: MASK, "host": "db"}]}
    assert value == before
    assert mask({"name": name, "value": "1234"}, 1000) == {"name": name, "value": MASK}
    for form in ("{}={}", "{}: {}", '"{}": "a {}"', "'{}': '{}'", '\\"{}\\": \\"{}\\"', "--{}={}"):
        assert SECRET not in mask_text("see " + form.format(name, SECRET), 1000)


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://app:{}@db/sales",
        "redis://:p@ss{}@cache",
        "https://x.example/a?page=2&sig={}",
        "https://maps.example/api?key={}",
        "curl -H 'Authorization: Token {}'",
        "use Bearer {} for it",
        "deploy --api-key {} --yes",
        "Settings(password=b'{}')",
        "Settings(token=Secret('{}'))",
        "Cookie: theme=dark; sid={}",
        "eyJhbGciOiJFUzI1NiJ9.eyJzdWIiOiJhIn0.{}",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
        "-----BEGIN PRIVATE KEY-----\n{}",
        "https://hooks.slack.com/services/T0/B0/{}",
        "error: url=https://x/?token={}",
        *(f"it is {prefix}{{}}." for prefix in ("sk-ant-", "ghp_", "xoxb-", "AIza", "sk_live_")),
        '{{"credentials": {{"user": "ada", "values": ["{}"]}}}}',
    ],
)
def test_a_text_is_masked_by_its_shape(text):
    masked = mask_text(text.format(SECRET), 1000)
    assert MASK in masked and SECRET not in masked


def test_what_is_no_credential_stays():
    value = {
        "max_tokens": 100,
        "token_url": "https://login.example:8443/token?page=2",
        "token_type": "Bearer",
        "secretName": "database-login",
        "auth": "none",
        "author": "Ada Lovelace",
        "key": "2024/report.csv",
        "password": None,
        "variable": {"name": "HOST", "value": "db.example"},
        "command": "login --token --verbose, with the token that you have",
        "text": "Basic arithmetic, a bearer instrument, task-0123456789abcdef0123 and a@b.example.",
        "json": '{"input_tokens":5}',
    }
    assert mask(value, 1000) == value


def test_a_cut_leaves_no_part_of_a_secret():
    text = f"{'x ' * 40}postgresql://app:{SECRET}@db {'y' * 10_000_000}"
    masked = mask_text(text, 104)
    assert len(masked) == 105 and SECRET[:4] not in masked


@pytest.mark.parametrize(
    "piece", ["a", "eyJ-", "://a:", "sk-", "token=", 'token="\\', "Bearer ", "[", "--token "]
)
def test_text_that_nearly_matches_everywhere_is_got_through(piece):
    assert mask_text(piece * 200_000, 200_000)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text())
def test_any_password_in_json_is_masked(password):
    text = "got " + json.dumps({"password": f"<{password}>", "user": "ada"})
    assert mask_text(text, 10_000) == f'got {{"password": "{MASK}", "user": "ada"}}'
