"""The single pod's claim, and the way from it to a database."""

import json
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from .manifests import CHART, DATABASE, EVERYTHING, LEAST, Manifests, chart, helm, overlay

MOVE = "--set=persistence.moveToDatabase=true"
FORMS = {
    "chart": lambda: (chart(LEAST), chart(LEAST, DATABASE, "--set=replicaCount=3")),
    "temporary": lambda: (chart(LEAST), chart(LEAST, DATABASE, "--set=queue.type=temporary")),
    "overlays": lambda: (overlay("one-replica"), overlay("many-replicas")),
}


@pytest.fixture(scope="module", params=FORMS)
def forms(request):
    """One pod on its claim, and pods on a database."""
    return FORMS[request.param]()


def marker_of(manifests):
    [marker] = [each for each in manifests.all("ConfigMap") if "steps" in each["data"]]
    return marker


def test_one_pod_can_write_to_a_claim_that_no_upgrade_deletes(forms):
    one, _ = forms
    claim = one["PersistentVolumeClaim"]
    assert one.claim == claim["metadata"]["name"]
    assert one.pod["securityContext"]["fsGroup"] == 10001
    for kept in claim, marker_of(one):
        assert "Prune=false" in kept["metadata"]["annotations"]["argocd.argoproj.io/sync-options"]


def test_helm_keeps_the_claim_and_its_marker():
    one = chart(LEAST)
    for kept in one["PersistentVolumeClaim"], marker_of(one):
        assert kept["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"


def test_a_database_needs_no_storage_class(forms):
    _, many = forms
    assert (many.claim, many.all("PersistentVolumeClaim")) == (None, [])


def test_no_pod_starts_without_the_claim_until_the_marker_is_gone(forms):
    one, many = forms
    marker = marker_of(one)
    [check] = many.pod["initContainers"]
    assert check["image"] == many.container["image"]
    [variable] = check["env"]
    source = {"name": marker["metadata"]["name"], "key": "steps", "optional": True}
    assert variable["valueFrom"] == {"configMapKeyRef": source}
    steps = marker["data"]["steps"]
    assert f"delete configmap {source['name']}\n" in steps
    held = subprocess.run(check["command"], env={variable["name"]: steps}, capture_output=True)
    assert (held.returncode, held.stdout.decode()) == (1, steps)
    assert subprocess.run(check["command"], env={}).returncode == 0


def test_the_pod_that_moves_has_the_claim_and_the_database_and_runs_alone():
    one, moving = chart(LEAST), chart(LEAST, DATABASE, MOVE)
    assert moving.deployment["metadata"] == one.deployment["metadata"]
    assert moving["PersistentVolumeClaim"] == one["PersistentVolumeClaim"]
    assert moving.claim == one.claim and "SAM_DATABASE_URL_FILE" in moving.env
    assert "initContainers" not in moving.pod
    assert not moving.all("ConfigMap")  # or Argo CD would put back the deleted marker


@pytest.fixture
def cluster(tmp_path):
    """Stands in for the API server that `lookup` asks. Gives Helm's flags, and what it serves."""
    kinds = {
        "/api/v1": ["ConfigMap", "PersistentVolumeClaim", "Service", "ServiceAccount"],
        "/apis/apps/v1": ["Deployment"],
    }
    apps = {"name": "apps", "versions": [{"groupVersion": "apps/v1", "version": "v1"}]}
    paths = {
        "/version": {"gitVersion": "v1.34.0"},
        "/api": {"versions": ["v1"]},
        "/apis": {"groups": [apps]},
    }
    for path, names in kinds.items():
        resources = [{"name": f"{n.lower()}s", "kind": n, "namespaced": True} for n in names]
        paths[path] = {"groupVersion": path.split("/", 2)[2], "resources": resources}

    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            found = paths.get(self.path.partition("?")[0])
            self.send_response(200 if found else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(found).encode() if found else b"")

    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        threading.Thread(target=server.serve_forever).start()
        (config := tmp_path / "kubeconfig").touch()
        url = f"http://127.0.0.1:{server.server_port}"
        flags = [f"--kubeconfig={config}", f"--kube-apiserver={url}"]
        yield [*flags, "--dry-run=server", "--disable-openapi-validation"], paths
        server.shutdown()


def test_helm_finds_out_by_itself_that_there_is_something_to_move(cluster):
    flags, paths = cluster
    least = [LEAST, DATABASE, "--set=podDisruptionBudget.enabled=false"]
    assert chart(*flags, *least).resources == chart(*least).resources
    marker = marker_of(chart(LEAST))
    paths[f"/api/v1/namespaces/agents/configmaps/{marker['metadata']['name']}"] = marker
    assert chart(*flags, *least).resources == chart(*least, MOVE).resources
    refused = helm("template", "my-agent", CHART, "--namespace=agents", *flags, EVERYTHING)
    assert marker["data"]["steps"] in refused.stderr


def test_the_claim_can_be_chosen_or_done_without():
    sized = chart(LEAST, "--set=persistence.size=50Gi,persistence.storageClass=ssd")
    spec = sized["PersistentVolumeClaim"]["spec"]
    assert (spec["resources"]["requests"]["storage"], spec["storageClassName"]) == ("50Gi", "ssd")
    own = chart(LEAST, "--set=persistence.existingClaim=mine")
    assert (own.claim, own.all("PersistentVolumeClaim")) == ("mine", []) and marker_of(own)
    none = chart(LEAST, "--set=persistence.enabled=false")
    assert (none.claim, none.all("PersistentVolumeClaim"), none.all("ConfigMap")) == (None, [], [])


def test_the_volumes_group_is_left_to_the_user_or_to_openshift():
    own = chart(LEAST, "--set=podSecurityContext.fsGroup=0")
    assert own.pod["securityContext"]["fsGroup"] == 0
    openshift = chart(LEAST, "--api-versions=security.openshift.io/v1")
    assert "fsGroup" not in openshift.pod["securityContext"]


def test_an_alert_watches_the_claim():
    on = "--set=metrics.prometheusRule.enabled=true,metrics.serviceMonitor.enabled=true"
    manifests = chart(LEAST, on, "--set=persistence.existingClaim=mine")
    [group] = manifests["PrometheusRule"]["spec"]["groups"]
    [rule] = [each for each in group["rules"] if each["alert"] == "SamAgentVolumeFilling"]
    assert rule["expr"].count('{namespace="agents", persistentvolumeclaim="mine"}') == 2


@pytest.fixture(scope="module")
def last_release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", "c687e74", "chart"], cwd=CHART.parent)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder / "chart"


@pytest.mark.parametrize(
    "flags",
    [
        [LEAST],
        [LEAST, "--set=queue.type=shared"],
        [LEAST, DATABASE],
        [LEAST, DATABASE, "--set=queue.type=temporary"],
        [EVERYTHING],
    ],
    ids=["least", "shared", "database", "temporary", "everything"],
)
def test_an_upgrade_from_1_1_0_changes_only_the_deployments_pods(flags, last_release, tmp_path):
    """Kubernetes refuses a new selector, and may refuse a change of strategy to Recreate."""
    old = Manifests(helm("template", "my-agent", last_release, "-n=agents", *flags).stdout)
    new = chart(*flags)
    assert old.deployment["metadata"]["name"] == new.deployment["metadata"]["name"]
    assert old.deployment["spec"] | {"template": 0} == new.deployment["spec"] | {"template": 0}
    # With --reuse-values, Helm takes the old chart's defaults in place of the new one's.
    reused = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(last_release / "values.yaml", reused)
    text = helm("template", "my-agent", reused, "-n=agents", *flags).stdout
    assert Manifests(text).resources == chart(*flags, "--set=resources.requests.cpu=250m").resources
