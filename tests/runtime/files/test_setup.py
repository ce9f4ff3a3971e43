import sys

import pytest

from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.files import make_artifacts
from solace_agent_mesh_langgraph.files.gcs_azure import open_azure
from solace_agent_mesh_langgraph.settings.storage import FileSettings


def test_no_store_is_the_default():
    assert make_artifacts(FileSettings(), "demo") is None


@pytest.mark.parametrize(
    ("variables", "cloud", "bucket"),
    [
        ("SAM_ARTIFACT_BUCKET=a ARTIFACT_BUCKET_NAME=b", "s3", "a"),
        ("ARTIFACT_BUCKET_NAME=a OBJECT_STORAGE_BUCKET_NAME=b", "s3", "a"),
        ("OBJECT_STORAGE_BUCKET_NAME=a S3_BUCKET_NAME=b", "s3", "a"),
        ("S3_BUCKET_NAME=a GCS_BUCKET_NAME=gs://the-graphs-own", "s3", "a"),
        ("OBJECT_STORAGE_TYPE=GCS ARTIFACT_BUCKET_NAME=a", "gcs", "a"),
        ("ARTIFACT_SERVICE_TYPE=gcs GCS_BUCKET_NAME=a S3_BUCKET_NAME=b", "gcs", "a"),
        ("OBJECT_STORAGE_TYPE=azure AZURE_STORAGE_CONTAINER_NAME=a", "azure", "a"),
        ("OBJECT_STORAGE_TYPE=azure AZURE_CONTAINER_NAME=a", "azure", "a"),
        ("AZURE_CONTAINER_NAME=the-graphs-own", "s3", None),
        ("OBJECT_STORAGE_TYPE=filesystem S3_BUCKET_NAME=left-over", "s3", None),
        ("OBJECT_STORAGE_TYPE=memory SAM_ARTIFACT_BUCKET=a", "s3", "a"),
    ],
)
def test_sams_own_variables_select_the_store(monkeypatch, variables, cloud, bucket):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    settings = FileSettings.from_env()
    assert (settings.cloud, settings.bucket) == (cloud, bucket)


@pytest.mark.parametrize(
    ("name", "value", "fix"),
    [
        ("SAM_ARTIFACT_BUCKET", "s3://files", "name alone"),
        ("OBJECT_STORAGE_TYPE", "minio", "'gcs'"),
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
        make_artifacts(FileSettings(directory=tmp_path, own_bucket="files"), "demo")


@pytest.mark.parametrize(
    ("kind", "library"), [(None, "boto3"), ("gcs", "obstore"), ("azure", "obstore")]
)
def test_a_missing_library_gives_the_install_command(monkeypatch, kind, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(SetupError, match=f'pip install "{library}>='):
        make_artifacts(FileSettings(kind=kind, own_bucket="files"), "demo")


@pytest.mark.parametrize(
    ("login", "fix"),
    [
        ({"kind": "gcs", "gcs_credentials": '"hunter2"'}, "GCS_CREDENTIALS_JSON"),
        ({"kind": "azure"}, "AZURE_STORAGE_CONNECTION_STRING"),
        (
            {"kind": "azure", "azure_connection_string": "hunter2"},
            "AZURE_STORAGE_CONNECTION_STRING",
        ),
        ({"kind": "azure", "azure_account": "a", "azure_key": "hunter2!"}, "_ACCOUNT_KEY"),
    ],
)
def test_a_bad_login_stops_start_up_and_is_not_shown(login, fix):
    with pytest.raises(SetupError, match=fix) as caught:
        make_artifacts(FileSettings(own_bucket="files", **login), "demo")
    assert "hunter2" not in str(caught.value)


def test_a_connection_string_as_the_portal_shows_it():
    login = "DefaultEndpointsProtocol=https;AccountName=acme;AccountKey=a2V5IQ==;"
    login += "EndpointSuffix=example\r"
    settings = FileSettings(kind="azure", azure_connection_string=login)
    config = open_azure("files", settings)._store.config
    assert (config["endpoint"], config["account_key"]) == ("https://acme.blob.example", "a2V5IQ==")


@pytest.mark.parametrize(("own", "region"), [({}, "eu-west-1"), ({"S3_REGION": "auto"}, "auto")])
def test_the_region_may_be_in_aws_region(own, region):
    assert FileSettings.from_env({"AWS_REGION": "eu-west-1"} | own).region == region


def test_googles_federation_file_is_refused_by_name(monkeypatch, tmp_path):
    (file := tmp_path / "login.json").write_text('{"type": "external_account"}')
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
    with pytest.raises(SetupError, match="external_account"):
        make_artifacts(FileSettings(kind="gcs", own_bucket="files"), "demo")


def test_an_endpoint_for_all_of_aws_is_not_taken_for_the_stores(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    with pytest.raises(SetupError, match="Set S3_ENDPOINT_URL"):
        make_artifacts(FileSettings.from_env({"S3_BUCKET_NAME": "files"}), "demo")
    meant = {"S3_BUCKET_NAME": "files", "AWS_ENDPOINT_URL_S3": "http://127.0.0.1:2"}
    assert FileSettings.from_env(meant).endpoint == "http://127.0.0.1:2"
