import subprocess
from pathlib import Path

import pytest
import yaml

EXAMPLE = Path(__file__).parents[2] / "examples/kubernetes"
OLDEST_KUBERNETES, NEWEST_KUBERNETES = "1.30", "1.37"


def render(overlay):
    return subprocess.check_output(["kustomize", "build", EXAMPLE / overlay], text=True)


def by_kind(manifests):
    return {resource["kind"]: resource for resource in yaml.safe_load_all(manifests)}


def validate(manifests, folder, version=NEWEST_KUBERNETES):
    path = folder / "manifests.yaml"
    path.write_text(manifests)
    command = ["kubernetes-validate", "--strict", "--kubernetes-version", version, path]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.fixture(scope="module", params=["one-replica", "many-replicas"])
def manifests(request):
    return render(request.param)


@pytest.fixture
def pod(manifests):
    return by_kind(manifests)["Deployment"]["spec"]["template"]


@pytest.mark.parametrize("version", [OLDEST_KUBERNETES, NEWEST_KUBERNETES])
def test_every_resource_fits_the_kubernetes_schemas(manifests, version, tmp_path):
    result = validate(manifests, tmp_path, version)
    assert result.returncode == 0, result.stdout
    # A resource with no schema only draws a warning, so the passes are counted.
    assert result.stdout.count("passed for resource") == len(by_kind(manifests)) == 4


@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [("readinessProbe", "readynessProbe", "readynessProbe"), ("replicas: 3", "replicas: x", "'x'")],
)
def test_the_validation_can_fail(right, wrong, named, tmp_path):
    result = validate(render("many-replicas").replace(right, wrong), tmp_path)
    assert result.returncode != 0
    assert named in result.stdout


def test_the_pod_meets_the_restricted_profile(pod):
    [container] = pod["spec"]["containers"]
    assert pod["spec"]["securityContext"]["runAsNonRoot"] is True
    assert pod["spec"]["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
    assert container["securityContext"]["allowPrivilegeEscalation"] is False
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert all("emptyDir" in volume for volume in pod["spec"]["volumes"])


def test_the_termination_period_outlasts_the_drain(manifests, pod):
    [container] = pod["spec"]["containers"]
    drain = int(by_kind(manifests)["ConfigMap"]["data"]["SAM_SHUTDOWN_GRACE_SECONDS"])
    wait = container["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in container else 0
    assert pod["spec"]["terminationGracePeriodSeconds"] >= wait + drain + 10


def test_the_resources_find_each_other(manifests, pod):
    resources = by_kind(manifests)
    [container] = pod["spec"]["containers"]
    labels = pod["metadata"]["labels"]
    assert resources["Service"]["spec"]["selector"] == labels
    assert resources["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    settings = {"configMapRef": {"name": resources["ConfigMap"]["metadata"]["name"]}}
    assert settings in container["envFrom"]


def test_pods_run_side_by_side_only_on_a_shared_queue(manifests):
    resources = by_kind(manifests)
    deployment = resources["Deployment"]["spec"]
    overlap = deployment["replicas"] > 1 or deployment["strategy"]["type"] != "Recreate"
    assert overlap == (resources["ConfigMap"]["data"].get("SAM_QUEUE_TYPE") == "shared")
