import sys

import pytest

from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.files import make_artifacts
from solace_agent_mesh_langgraph.settings.files import FileSettings


def test_no_store_is_the_default():
    assert make_artifacts(FileSettings(), "demo") is None


@pytest.mark.parametrize("name", ["SAM_ARTIFACT_BUCKET", "ARTIFACT_BUCKET_NAME", "S3_BUCKET_NAME"])
def test_sams_own_variables_name_the_bucket(monkeypatch, name):
    monkeypatch.setenv(name, "files")
    assert FileSettings.from_env().bucket == "files"


@pytest.mark.parametrize(
    ("name", "value", "fix"),
    [
        ("SAM_ARTIFACT_BUCKET", "s3://files", "name alone"),
        ("S3_ENDPOINT_URL", "localhost:9000", "give a URL"),
        ("S3_ENDPOINT_URL", "http://my_store:9000", "give a URL"),
    ],
)
def test_a_bad_value_names_its_variable_and_fix(monkeypatch, name, value, fix):
    monkeypatch.setenv("SAM_ARTIFACT_BUCKET", "files")
    monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=f"{name}.*{fix}"):
        make_artifacts(FileSettings.from_env(), "demo")


def test_a_missing_folder_stops_start_up(tmp_path):
    with pytest.raises(SetupError, match=r"SAM_ARTIFACT_DIR=.*absent' is not a folder"):
        make_artifacts(FileSettings(directory=tmp_path / "absent"), "demo")


def test_two_stores_stop_start_up(tmp_path):
    with pytest.raises(SetupError, match="both set"):
        make_artifacts(FileSettings(directory=tmp_path, bucket="files"), "demo")


def test_a_bucket_without_boto3_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(SetupError, match=r"pip install 'solace-agent-mesh-langgraph\[s3\]'"):
        make_artifacts(FileSettings(bucket="files"), "demo")
