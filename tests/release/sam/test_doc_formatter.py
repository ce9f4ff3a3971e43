"""The main job: an example built on the base image, started with --env-file, works on SAM."""

import pytest

from tests.release.image.containers import EXAMPLES, LOCKED_DOWN, build, started, tag_of
from tests.release.sam.kit import NAMESPACE
from tests.support.broker import free_port
from tests.support.openai_server import OpenAIServer

EXAMPLE = EXAMPLES / "doc_formatter"
NOTES = "failover took 40s. Ana to tune it"
DOCUMENT = "## Summary\nFailover is slow.\n\n## Action Items\n- [ ] Ana: tune it"


@pytest.fixture(scope="module")
def model(sam, tmp_path_factory):
    """The model server of a running DocFormatter container."""
    build(EXAMPLE)
    env_file = tmp_path_factory.mktemp("doc_formatter") / ".env"
    flags = ["--network=host", f"--env-file={env_file}", *LOCKED_DOWN]
    with OpenAIServer(DOCUMENT) as server:
        # Quoted, as `sam init` writes them.
        env_file.write_text(
            f'NAMESPACE="{NAMESPACE}"\n'
            f'SOLACE_BROKER_URL="{sam.broker_url}"\n'
            f'OPENAI_BASE_URL="{server.base_url}"\n'
            'OPENAI_API_KEY="test-key"\n'
            'SAM_HTTP_HOST="127.0.0.1"\n'
            f'SAM_HTTP_PORT="{free_port()}"\n'
            "SAM_DISCOVERY_INTERVAL_SECONDS=1\n"
        )
        with started(image=tag_of(EXAMPLE), flags=flags) as container:
            container.wait_until(lambda: "is on the mesh" in container.log)
            sam.wait_for_agents("DocFormatter")
            yield server


@pytest.mark.parametrize(
    ("agent", "message"),
    [("DocFormatter", NOTES), ("OrchestratorAgent", f"ask DocFormatter: {NOTES}")],
)
def test_it_answers_the_gateway_and_the_orchestrator(sam, model, agent, message):
    reply = sam.gateway.chat(agent).say(message)

    assert (reply.state, reply.text, "".join(reply.deltas)) == ("completed", DOCUMENT, DOCUMENT)
    # Neither the gateway's timestamp nor the orchestrator's preamble reaches the model.
    assert model.requests[-1]["messages"][1:] == [{"role": "user", "content": NOTES}]
    assert model.keys[-1] == "test-key"
