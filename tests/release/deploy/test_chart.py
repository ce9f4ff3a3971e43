"""What the chart makes of its values."""

import json
import re
import shlex

import pytest
import yaml

from solace_agent_mesh_langgraph.settings.http import OPEN_ISSUERS

from .manifests import CHART, DATABASE, EVERYTHING, LEAST, ROOT, chart, helm

GOOGLE = "--set=http.oidc.issuer=https://accounts.google.com,http.oidc.audience=agent"
DIGEST = "sha256:" + "0" * 64


@pytest.fixture(scope="module")
def everything():
    return chart(EVERYTHING)


@pytest.mark.parametrize("values", [LEAST, EVERYTHING], ids=["least", "everything"])
def test_helm_lint_accepts_it(values):
    result = helm("lint", "--strict", CHART, values)
    assert result.returncode == 0, result.stdout


def test_an_image_and_a_broker_are_enough():
    least = chart(LEAST)
    kinds = {"ConfigMap", "Deployment", "PersistentVolumeClaim", "Service", "ServiceAccount"}
    assert {each["kind"] for each in least.resources} == kinds
    assert "SAM_QUEUE_TYPE" not in least.env
    assert least.container["image"] == "my-agent:1"
    assert least.env["SOLACE_BROKER_URL"] == "tcp://broker:55555"


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ([], "Set image.repository"),
        ([LEAST, "--set=broker.url="], "Set broker.url"),
        ([LEAST, "--set=image.tag=v2"], "ends in a tag"),
        ([LEAST, "--set=replicaCount=2"], "set database.existingSecret"),
        ([LEAST, "--set=replicaCount=2,queue.type=shared"], "set database.existingSecret"),
        ([LEAST, DATABASE, "--set=replicaCount=2,queue.type=temporary"], "unset queue.type"),
        ([EVERYTHING, "--set=queue.type=temporary"], "unset queue.type"),
        ([EVERYTHING, "--set=persistence.moveToDatabase=true"], "one pod must move them"),
        ([LEAST, "--set=env.AGENT_STATE_DIR=/tmp"], "Use persistence"),
        ([EVERYTHING, "--set=database.existingSecret="], "set database.existingSecret"),
        ([EVERYTHING, "--set=queue.name="], "Set broker.url and queue.name"),
        ([EVERYTHING, "--set=autoscaling.semp.url="], "Set autoscaling.semp.url"),
        ([EVERYTHING, "--set=autoscaling.minReplicas=0"], "SAM forgets the agent"),
        ([EVERYTHING, "--set=autoscaling.maxReplicas=1"], "above autoscaling.maxReplicas"),
        ([EVERYTHING, "--set=broker.existingSecret=broker"], "Keep one"),
        ([EVERYTHING, "--set=env.AGENT_GRAPH=*"], "queue.name is for one agent"),
        ([EVERYTHING, "--set=env.SAM_ARTIFACT_DIR=/artifacts-2"], "Mount SAM's volume"),
        ([EVERYTHING, "--set=env.SAM_QUEUE_TYPE=temporary"], "Use queue.type"),
        ([LEAST, "--set=env.SAM_DATABASE_URL_FILE=/url"], "Use database.existingSecret"),
        ([EVERYTHING, "--set=http.existingSecret="], "Say who may call"),
        ([EVERYTHING, "--set=http.oidc.issuer=https://login.example.com"], "go together"),
        ([EVERYTHING, "--set=http.oidc.allow={ada}"], "needs http.oidc.issuer"),
        ([EVERYTHING, GOOGLE], "Say who may call in http.oidc.allow"),
        ([EVERYTHING, "--set=http.enabled=false"], "An Ingress needs"),
        ([EVERYTHING, "--set-json=networkPolicy.from=[]"], "Name them in networkPolicy.from"),
        ([LEAST, "--set=metrics.prometheusRule.enabled=true"], "Set metrics.serviceMonitor"),
        ([EVERYTHING, "--set=env.SOLACE_BROKER_PASSWORD=x"], "a Secret gives it too"),
        ([LEAST, "--name-template=my.agent"], "set fullnameOverride"),
        ([LEAST, r"--set=podAnnotations.proxy\.istio\.io/config=45s"], "must be a map"),
        # The schema's refusals.
        ([LEAST, "--set=replicas=3"], "'replicas' not allowed"),
        ([LEAST, "--set=persistence.size=8GB"], "/persistence/size"),
        ([LEAST, "--set=queue.type=durable"], "/queue/type"),
        ([LEAST, "--set=broker.url=tcp://user:password@broker"], "/broker/url"),
        ([EVERYTHING, "--set-json=image.tag=1.10"], "/image/tag"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsafe_values_are_refused_with_their_fix(flags, advice):
    result = helm("template", CHART, *flags)
    assert result.returncode != 0
    assert advice in result.stderr


def test_the_chart_passes_on_who_may_call_and_knows_the_runtimes_open_issuers():
    env = chart(EVERYTHING, GOOGLE, "--set=http.oidc.allow={@example.com,role:Billing Admin}").env
    assert env["SAM_HTTP_OIDC_ALLOW"] == "@example.com,role:Billing Admin"
    assert f"`{OPEN_ISSUERS}`" in (CHART / "templates/checks.yaml").read_text()


def test_a_map_or_list_with_its_entries_commented_out_is_an_empty_one(tmp_path):
    def emptied(values):
        return {
            name: emptied(value) if value else None
            for name, value in values.items()
            if isinstance(value, dict) or value == []
        }

    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    on = [LEAST, DATABASE, "--set=queue.name=q,networkPolicy.enabled=true"]
    on += ["--set=autoscaling.enabled=true,autoscaling.semp.url=http://b"]
    on += ["--set=autoscaling.semp.existingSecret=semp,metrics.dashboard.enabled=true"]
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(emptied(defaults)))
    assert chart(*on, f"--values={tmp_path / 'values.yaml'}").resources == chart(*on).resources


def test_the_schema_and_the_defaults_name_the_same_values():
    def compare(schema, values):
        assert schema["properties"].keys() == values.keys()
        for name, part in schema["properties"].items():
            if "properties" in part:
                compare(part, values[name])

    schema = json.loads((CHART / "values.schema.json").read_text())
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    compare(schema, values | {"global": {}, "enabled": True})


def test_variables_reach_the_pod_as_written(tmp_path):
    texts = {"A": '$(HOME) $$ {{ .Values }} "x": #y\n\\ü\U0001f600', "B": "007", "C": "no", "D": ""}
    others = {"E": 10_000_000, "F": False, "G": 0.5, "H": {"a": ["<b>", 1]}, "LOG_FORMAT": "text"}
    (tmp_path / "values.yaml").write_text(yaml.safe_dump({"env": texts | others}))
    manifests = chart(LEAST, f"--values={tmp_path / 'values.yaml'}")
    written = {"E": "10000000", "F": "false", "G": "0.5", "H": '{"a":["<b>",1]}'}
    assert (texts | others | written).items() <= manifests.env.items()
    assert manifests.container["env"][0]["value"].startswith("$$(HOME) $$$$ ")


def test_a_digest_pins_the_image():
    pinned = chart(EVERYTHING, f"--set=image.repository=host:5000/agent,image.digest={DIGEST}")
    assert pinned.container["image"] == f"host:5000/agent:1.0@{DIGEST}"


def test_each_secret_is_a_file(everything):
    twins = {name: path for name, path in everything.env.items() if name.endswith("_FILE")}
    assert {name: everything.secret_files[path] for name, path in twins.items()} == {
        "AGENT_CONTEXT_FILE": ("context", "context.json"),
        "SAM_DATABASE_URL_FILE": ("postgres", "uri"),
        "SAM_HTTP_TOKEN_FILE": ("callers", "token"),
        "SOLACE_BROKER_PASSWORD_FILE": (everything["Secret"]["metadata"]["name"], "password"),
    }


def test_keda_owns_the_number_of_replicas_and_watches_their_queue(everything):
    scaled = everything["ScaledObject"]["spec"]
    assert "replicas" not in everything.deployment["spec"]
    assert scaled["scaleTargetRef"]["name"] == everything.deployment["metadata"]["name"]
    assert scaled["triggers"] == [
        {
            "type": "solace-event-queue",
            "metadata": {
                "solaceSempBaseURL": "https://broker.example.com:943",
                "messageVpn": everything.env["SOLACE_BROKER_VPN"],
                "queueName": everything.env["SAM_QUEUE_NAME"],
                "messageCountTarget": "50",
            },
            "authenticationRef": {"name": everything["TriggerAuthentication"]["metadata"]["name"]},
        }
    ]


def test_a_network_policy_with_no_peers_admits_nobody_and_leaves_egress_open():
    policy = chart(LEAST, "--set=networkPolicy.enabled=true")["NetworkPolicy"]["spec"]
    assert policy["policyTypes"] == ["Ingress"]
    assert "ingress" not in policy


def test_egress_rules_leave_dns_open_on_openshift_too(everything):
    dns, _own = everything["NetworkPolicy"]["spec"]["egress"]
    ports = [{"port": port, "protocol": kind} for port in (53, 5353) for kind in ("UDP", "TCP")]
    assert dns == {"ports": ports}


def test_on_gke_pods_keep_apart_by_a_key_that_autopilot_admits():
    [[rule]] = (
        chart(LEAST, "--api-versions=auto.gke.io/v1").pod["affinity"]["podAntiAffinity"].values()
    )
    assert rule["topologyKey"] == "topology.kubernetes.io/region"


@pytest.mark.parametrize("own", [{"concurrency": 2}, {"terminationDrainDuration": "9s"}], ids=str)
def test_the_users_own_istio_settings_stay(own):
    given = json.dumps({"proxy.istio.io/config": yaml.safe_dump(own), "team": "billing"})
    annotations = chart(LEAST, f"--set-json=podAnnotations={given}").annotations
    proxy = json.loads(annotations["proxy.istio.io/config"])
    assert proxy == {"terminationDrainDuration": "40s"} | own
    assert annotations["team"] == "billing"


def test_an_aks_identity_labels_the_pod_and_leaves_the_selector_alone(everything):
    aks = chart(
        EVERYTHING, r"--set=serviceAccount.annotations.azure\.workload\.identity/client-id=a"
    )
    assert "azure.workload.identity/use" not in everything.labels
    assert aks.labels == everything.labels | {"azure.workload.identity/use": "true"}
    assert aks.deployment["spec"]["selector"] == everything.deployment["spec"]["selector"]


def test_the_users_own_anti_affinity_stays(everything):
    [rules] = everything.pod["affinity"]["podAntiAffinity"].values()
    assert [rule["topologyKey"] for rule in rules] == ["kubernetes.io/hostname", "kubernetes.io/os"]


def test_alerts_read_documented_metrics_of_this_release_alone(everything):
    selector = everything["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert selector.items() <= everything["Service"]["metadata"]["labels"].items()
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    [group] = everything["PrometheusRule"]["spec"]["groups"]
    for rule in group["rules"]:
        series = re.findall(r"\b(up|sam_\w+?)(?:_bucket)?\b(\{.*?\})?", rule["expr"])
        assert series
        for metric, labels in series:
            assert metric == "up" or f"`{metric}`" in manual
            assert labels.startswith('{job="my-agent", namespace="agents"')


def test_an_alert_can_be_left_out(everything):
    fewer = chart(EVERYTHING, "--set=metrics.prometheusRule.disabled={SamAgentDown}")
    [[first, *others], kept] = (
        each["PrometheusRule"]["spec"]["groups"][0]["rules"] for each in (everything, fewer)
    )
    assert (first["alert"], others) == ("SamAgentDown", kept)


def test_the_dashboard_is_unchanged(everything):
    [text] = everything["ConfigMap"]["data"].values()
    assert text == (CHART / "files/dashboard.json").read_text()


@pytest.mark.parametrize("page", ["guide", "kubernetes"])
def test_the_manuals_install_command_renders(page):
    text = (ROOT / f"docs/{page}.md").read_text()
    [flags] = re.findall(r"^helm install .*\n((?:  --.*\n)+)", text, re.M)
    assert chart(*shlex.split(flags.replace("\\\n", " ")))["Deployment"]


def test_the_manuals_examples_add_up(tmp_path):
    flags = []
    for text in re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S):
        (path := tmp_path / f"{len(flags)}.yaml").write_text(text)
        flags.append(f"--values={path}")
        manifests = chart(*flags)
    assert manifests["ScaledObject"] and manifests["NetworkPolicy"]
