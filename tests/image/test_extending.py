"""Images that start `FROM` ours."""

import pytest

from tests.image.containers import EXAMPLES, LOCKED_DOWN, build, run, tag_of

pytestmark = pytest.mark.timeout(400)

DOCKERFILE = """
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
COPY requirements.txt .
RUN %s
"""


def project(folder, requirements, command="pip install -r requirements.txt"):
    (folder / "Dockerfile").write_text(DOCKERFILE % command)
    (folder / "requirements.txt").write_text(requirements)
    return folder


@pytest.mark.parametrize(
    "example", sorted(path.parent.name for path in EXAMPLES.glob("*/Dockerfile"))
)
def test_the_example_builds_and_passes_its_check(example):
    build(EXAMPLES / example)
    flags = [*LOCKED_DOWN, "--env=OPENAI_API_KEY=unused"]
    run("check", image=tag_of(EXAMPLES / example), flags=flags)


def test_the_extras_install_beside_the_runtime_and_leave_it_as_it_was(tmp_path):
    build(project(tmp_path, "solace-agent-mesh-langgraph[s3,tracing]\n"))
    image = tag_of(tmp_path)
    run("python", "-c", "import boto3, opentelemetry.sdk.trace", image=image, flags=LOCKED_DOWN)
    pinned = run("cat", "/opt/venv/constraints.txt").stdout.split()
    installed = run("pip", "list", "--local", "--format=freeze", image=image).stdout.split()
    assert set(pinned) < set(installed)


@pytest.mark.parametrize("pip", ["pip", "python -m pip"])
def test_a_requirement_that_conflicts_with_the_runtime_fails_the_build(tmp_path, pip):
    command = f"{pip} install -r requirements.txt"
    result = build(project(tmp_path, "pydantic<2\n", command), check=False)
    assert result.returncode != 0
    assert "(constraint) pydantic==" in result.stdout


def test_the_pins_can_be_lifted_on_purpose(tmp_path):
    command = "PIP_CONSTRAINT= pip install -r requirements.txt && pip check"
    build(project(tmp_path, "tenacity==9.0.0\n", command))
    assert "tenacity==9.0.0" in run("pip", "freeze", image=tag_of(tmp_path)).stdout
