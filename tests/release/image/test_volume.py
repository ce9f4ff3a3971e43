"""Where a container keeps its conversations."""

import json
import uuid

import pytest

from tests.release.image.containers import (
    EXAMPLES,
    LOCKED_DOWN,
    build,
    engine,
    run,
    started,
    tag_of,
)
from tests.runtime.cli.commands import command
from tests.support.broker import BrokerProcess, free_port
from tests.support.mesh import MeshCaller

pytestmark = pytest.mark.timeout(240)

STATE = "/var/lib/agent"
CALCULATOR = f"--volume={EXAMPLES / 'calculator'}:/agent:ro"
HTTP_ALONE = ["--env=SAM_TRANSPORTS=http", "--env=SAM_HTTP_ALLOW_ANONYMOUS=true"]


@pytest.fixture
def volume():
    yield (name := f"sam-langgraph-test-{uuid.uuid4().hex[:12]}")
    engine("volume", "rm", "--force", name)


async def test_a_new_container_on_the_volume_of_a_killed_one_remembers(volume):
    with BrokerProcess() as broker:
        flags = [CALCULATOR, *LOCKED_DOWN, f"--volume={volume}:{STATE}", "--network=host"]
        flags += [f"--env=SOLACE_BROKER_URL={broker.url}", "--env=SAM_HTTP_HOST=127.0.0.1"]
        async with MeshCaller(broker.url, "sam-demo", "Calculator") as mesh:
            for text, answer in ("rent = 1450", "rent = 1450"), ("rent * 12", "17400"):
                with started(flags=[*flags, f"--env=SAM_HTTP_PORT={free_port()}"]) as container:
                    container.wait_until(lambda: "is on the mesh" in container.log)
                    assert (await mesh.ask(text, context="chat")).text == answer
                    container.signal("KILL")
                    assert container.exit_code() == 137


def test_any_user_gets_a_volume_that_it_can_write_without_naming_one():
    with started(flags=[CALCULATOR, *LOCKED_DOWN, *HTTP_ALONE, "--network=none"]) as container:
        container.wait_until(lambda: "speaks A2A at" in container.log)
        assert ".sqlite" in container.exec("ls", STATE).stdout
        [details] = json.loads(engine("inspect", container.name).stdout)
        assert {each["Destination"]: each["Type"] for each in details["Mounts"]}[STATE] == "volume"
        # Podman gives a new volume to the container's user. Docker relies on the mode alone.
        assert container.exec("stat", "--format=%a", STATE).stdout == "777\n"


def test_a_folder_that_cannot_be_written_stops_the_start_with_the_fix(tmp_path):
    tmp_path.chmod(0o755)
    flags = [CALCULATOR, *LOCKED_DOWN, *HTTP_ALONE, f"--volume={tmp_path}:{STATE}"]
    result = run(flags=flags, check=False)
    assert result.returncode != 0
    assert f"cannot write in {STATE}" in result.stdout
    assert "Give the user 4242 the right to write" in result.stdout
    assert "Traceback" not in result.stdout


def test_a_build_that_copies_and_checks_a_project_holds_no_conversations(tmp_path):
    (tmp_path / ".dockerignore").write_text(".venv")
    (tmp_path / ".sam-langgraph").mkdir()
    (tmp_path / ".sam-langgraph/agent.sqlite").write_text("a user's words")
    command("init", tmp_path)
    with (tmp_path / "Dockerfile").open("a") as file:
        file.write("RUN sam-langgraph check\n")
    build(tmp_path)
    files = run("find", "/agent", STATE, image=tag_of(tmp_path)).stdout
    assert "/agent/agent.py" in files
    assert ".sam-langgraph" not in files and f"{STATE}/" not in files
