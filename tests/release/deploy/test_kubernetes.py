"""What holds for the chart and the overlays alike."""

import functools
import subprocess

import pytest
import yaml

from solace_agent_mesh_langgraph.settings.config import Config

from .manifests import DATABASE, EVERYTHING, LEAST, chart, overlay, selects

OLDEST_KUBERNETES, NEWEST_KUBERNETES = "1.30", "1.37"
CUSTOM = ("keda.sh/", "monitoring.coreos.com/")
SETUPS = {
    "one-replica": lambda: overlay("one-replica"),
    "many-replicas": lambda: overlay("many-replicas"),
    "least": lambda: chart(LEAST),
    "replicas": lambda: chart(LEAST, DATABASE, "--set=replicaCount=3"),
    "temporary-with-database": lambda: chart(LEAST, DATABASE, "--set=queue.type=temporary"),
    "moving": lambda: chart(LEAST, DATABASE, "--set=persistence.moveToDatabase=true"),
    "no-claim": lambda: chart(LEAST, "--set=persistence.enabled=false"),
    "http-alone": lambda: chart(EVERYTHING, "--set=broker.url=,autoscaling.enabled=false"),
    "everything": lambda: chart(EVERYTHING, "--set=shutdownGraceSeconds=600"),
}


@functools.cache
def render(setup):
    return SETUPS[setup]()


@pytest.fixture(params=SETUPS)
def manifests(request):
    return render(request.param)


def validate(resources, folder, version=NEWEST_KUBERNETES):
    path = folder / "manifests.yaml"
    path.write_text(yaml.safe_dump_all(resources))
    command = ["kubernetes-validate", "--strict", "--kubernetes-version", version, path]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize("version", [OLDEST_KUBERNETES, NEWEST_KUBERNETES])
def test_every_resource_fits_the_kubernetes_schemas(version, tmp_path):
    setups = map(render, ["one-replica", "many-replicas", "least", "everything"])
    resources = [resource for setup in setups for resource in setup.resources]
    built_in = [each for each in resources if not each["apiVersion"].startswith(CUSTOM)]
    result = validate(built_in, tmp_path, version)
    assert result.returncode == 0, result.stdout
    # A resource with no schema only draws a warning, so the passes are counted.
    assert result.stdout.count("passed for resource") == len(built_in) > 0


def test_the_validation_can_fail(tmp_path):
    text = yaml.safe_dump(render("least").deployment).replace("readinessProbe", "readynessProbe")
    result = validate([yaml.safe_load(text)], tmp_path)
    assert result.returncode != 0
    assert "readynessProbe" in result.stdout


def test_the_pod_meets_the_restricted_profile(manifests):
    pod = manifests.pod["securityContext"]
    assert pod["runAsNonRoot"] is True
    assert pod["seccompProfile"] == {"type": "RuntimeDefault"}
    for container in manifests.container, *manifests.pod.get("initContainers", ()):
        assert container["securityContext"]["allowPrivilegeEscalation"] is False
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    kinds = {kind for volume in manifests.pod["volumes"] for kind in volume} - {"name"}
    assert kinds <= {"configMap", "emptyDir", "persistentVolumeClaim", "projected", "secret"}


def test_the_agent_accepts_the_pods_settings(manifests, tmp_path, monkeypatch):
    env = manifests.env
    secrets = {"SAM_DATABASE_URL_FILE": "postgresql://db/agent", "AGENT_CONTEXT_FILE": "{}"}
    for name in (name for name in env if name.endswith("_FILE")):
        assert env[name] in manifests.secret_files
        (tmp_path / name).write_text(secrets.get(name, "word"))
        env[name] = str(tmp_path / name)
    env |= {name: str(tmp_path) for name in env if name.endswith("_DIR")}
    # As from a Secret in envFrom, over which `env` wins.
    twins = {name.removesuffix("_FILE"): "stale" for name in env if name.endswith("_FILE")}
    for name, value in (twins | env).items():
        monkeypatch.setenv(name, value)
    config = Config.from_env()
    assert (config.storage.database_url is not None) == ("SAM_DATABASE_URL_FILE" in env)
    assert env["SAM_STARTUP_WAIT_SECONDS"] == "300"


def test_a_stopping_pod_leaves_the_service_first_and_has_time_to_drain(manifests):
    lifecycle = manifests.container.get("lifecycle")
    pause = lifecycle["preStop"]["sleep"]["seconds"] if lifecycle else 0
    assert pause or manifests.env["SAM_TRANSPORTS"] == "solace"
    drain = int(manifests.env["SAM_SHUTDOWN_GRACE_SECONDS"])
    assert manifests.pod["terminationGracePeriodSeconds"] >= pause + drain + 10


def test_an_istio_sidecar_stays_for_as_long_as_the_agent_may(manifests):
    proxy = yaml.safe_load(manifests.annotations["proxy.istio.io/config"])
    seconds = manifests.pod["terminationGracePeriodSeconds"]
    assert proxy == {"terminationDrainDuration": f"{seconds}s"}


def test_the_pod_asks_for_the_cpu_that_gke_autopilot_requires_with_anti_affinity(manifests):
    assert manifests.container["resources"]["requests"]["cpu"] == "500m"


def test_openshift_may_choose_the_user(manifests):
    for part in manifests.pod, manifests.container, *manifests.pod.get("initContainers", ()):
        assert not {"runAsUser", "runAsGroup"} & part["securityContext"].keys()


def test_the_cluster_chooses_between_ipv4_and_ipv6(manifests):
    assert not {"clusterIP", "ipFamilies"} & manifests["Service"]["spec"].keys()
    for probe in "startupProbe", "livenessProbe", "readinessProbe":
        assert "host" not in manifests.container[probe]["httpGet"]


def test_the_resources_find_the_pods(manifests):
    selectors = [{"matchLabels": manifests["Service"]["spec"]["selector"]}]
    selectors += [each["spec"]["podSelector"] for each in manifests.all("NetworkPolicy")]
    for resource in manifests.deployment, *manifests.all("PodDisruptionBudget"):
        selectors.append(resource["spec"]["selector"])
    assert all(each["matchLabels"] and selects(each, manifests) for each in selectors)


def test_pods_run_side_by_side_only_if_they_share_the_queue_and_the_database(manifests):
    env, strategy = manifests.env, manifests.deployment["spec"]["strategy"]
    one_queue = env.get("SAM_QUEUE_TYPE") == "shared" or env.get("SAM_TRANSPORTS") == "http"
    if one_queue and "SAM_DATABASE_URL_FILE" in env and not manifests.claim:
        assert strategy["rollingUpdate"]["maxUnavailable"] == 0
        assert not manifests.waits_for(manifests)
    else:
        assert strategy == {"type": "Recreate"}
        assert manifests.waits_for(manifests)


@pytest.mark.parametrize("setups", [("one-replica", "many-replicas"), ("least", "replicas")])
def test_a_switch_to_replicas_or_back_starts_no_pod_until_the_old_ones_have_ended(setups):
    one, many = map(render, setups)
    assert many.waits_for(one) and one.waits_for(many)
    # Within one Deployment, the old pod would stay until a new one was ready.
    assert one.deployment["metadata"]["name"] != many.deployment["metadata"]["name"]


def test_many_replicas_stops_the_pod_of_one_replica():
    single = render("one-replica").deployment
    deployments = render("many-replicas").all("Deployment")
    [same] = [each["spec"] for each in deployments if each["metadata"] == single["metadata"]]
    assert (same["replicas"], same["selector"]) == (0, single["spec"]["selector"])
