"""Renders the chart and the overlays, and reads what comes out."""

import subprocess
from pathlib import Path

import yaml

from tests.support import ROOT

CHART = ROOT / "chart"
EVERYTHING = f"--values={Path(__file__).parent / 'everything.yaml'}"
LEAST = "--set=image.repository=my-agent:1,broker.url=tcp://broker:55555"
DATABASE = "--set=database.existingSecret=postgres"


def helm(*arguments):
    return subprocess.run(["helm", *arguments], capture_output=True, text=True)


def chart(*flags):
    result = helm("template", "my-agent", CHART, "--namespace=agents", *flags)
    assert result.returncode == 0, result.stderr
    return Manifests(result.stdout)


def overlay(name):
    folder = ROOT / "examples/kubernetes" / name
    return Manifests(subprocess.check_output(["kustomize", "build", folder], text=True))


class Manifests:
    def __init__(self, text):
        self.resources = list(yaml.safe_load_all(text))

    def all(self, kind):
        return [each for each in self.resources if each["kind"] == kind]

    def __getitem__(self, kind):
        [resource] = self.all(kind)
        return resource

    @property
    def deployment(self):
        """The one that has pods."""
        [running] = [each for each in self.all("Deployment") if each["spec"].get("replicas") != 0]
        return running

    @property
    def pod(self):
        return self.deployment["spec"]["template"]["spec"]

    @property
    def labels(self):
        return self.deployment["spec"]["template"]["metadata"]["labels"]

    @property
    def annotations(self):
        return self.deployment["spec"]["template"]["metadata"]["annotations"]

    @property
    def container(self):
        [container] = self.pod["containers"]
        return container

    @property
    def env(self):
        maps = {each["metadata"]["name"]: each["data"] for each in self.all("ConfigMap")}
        env = {}
        for source in self.container.get("envFrom", ()):
            if "configMapRef" in source:
                env |= maps[source["configMapRef"]["name"]]
        own = self.container.get("env", ())
        return env | {each["name"]: each["value"].replace("$$", "$") for each in own}

    @property
    def secret_files(self):
        """For each mounted path, the name and key of its Secret."""
        volumes = {volume["name"]: volume for volume in self.pod["volumes"]}
        files = {}
        for mount in self.container["volumeMounts"]:
            assert "subPath" not in mount  # such a file never changes
            volume = volumes[mount["name"]]
            for source in volume.get("projected", {}).get("sources", [volume]):
                secret = source.get("secret", {})
                name = secret.get("name") or secret.get("secretName")
                for item in secret.get("items", ()):
                    files[f"{mount['mountPath']}/{item['path']}"] = name, item["key"]
        return files

    @property
    def claim(self):
        """The name of the claim that is mounted where the image keeps its state, if one is."""
        mounts = {each["mountPath"]: each["name"] for each in self.container["volumeMounts"]}
        claims = {each["name"]: each.get("persistentVolumeClaim") for each in self.pod["volumes"]}
        return (claims.get(mounts.get("/var/lib/agent")) or {}).get("claimName")

    def waits_for(self, other):
        """Whether the pod starts only when no pod of `other` runs on any node."""
        rules = self.pod["affinity"]["podAntiAffinity"]
        return any(
            rule["topologyKey"] == "kubernetes.io/os" and selects(rule["labelSelector"], other)
            for rule in rules["requiredDuringSchedulingIgnoredDuringExecution"]
        )


def selects(selector, manifests):
    labels = manifests.labels
    return selector["matchLabels"].items() <= labels.items() and all(
        (labels.get(each["key"]) in each["values"]) == (each["operator"] == "In")
        for each in selector.get("matchExpressions", ())
    )
