"""One pod on its volume, then on Postgres, then replicas, while the conversations go on."""

import asyncio
import json
import shutil

import pytest

from tests.support.exchange import until

from .kube import CHART, LAST_CHART
from .load import Load

ADVICE = "one pod must move them to the database before replicas start"
CPU = "100m"  # so that three replicas fit on a small node


class Helm:
    def __init__(self, namespace, image, settings, _folder):
        self.namespace = namespace
        self.values = {
            "image": {"repository": image, "tag": "last-release"},
            "broker": {"url": settings["SOLACE_BROKER_URL"]},
            "env": {"LEDGER": settings["LEDGER"]},
            "resources": {"requests": {"cpu": CPU}},
        }

    async def install(self):
        await self.namespace.install(self.values, chart=LAST_CHART)
        old = await self.namespace.settled(1)
        self.values["image"]["tag"] = "current"
        await self.namespace.install(self.values, "--reuse-values")
        await self.namespace.settled(1, gone=old)

    async def add_replicas_too_early(self):
        self.values["database"] = {"existingSecret": "agent-secrets", "urlKey": "SAM_DATABASE_URL"}
        with pytest.raises(AssertionError, match=ADVICE):
            await self.add_replicas()

    async def add_database(self):
        await self.namespace.install(self.values)

    async def add_replicas(self):
        await self.namespace.install(self.values | {"replicaCount": 3})


class Kustomize:
    def __init__(self, namespace, image, settings, folder):
        self.namespace, self.folder = namespace, folder
        shutil.copytree(CHART.parent / "examples/kubernetes", folder / "example")
        literals = [f"{name}={value}" for name, value in settings.items()]
        cpu = "/spec/template/spec/containers/0/resources/requests/cpu"
        patch = json.dumps([{"op": "replace", "path": cpu, "value": CPU}])
        self.changes = {
            "patches": [{"target": {"kind": "Deployment"}, "patch": patch}],
            "images": [
                {"name": "registry.example.com/my-agent", "newName": image, "newTag": "current"}
            ],
            "configMapGenerator": [
                {"name": "agent-settings", "behavior": "merge", "literals": literals}
            ],
        }

    async def install(self):
        await self._apply("one-replica")

    async def add_replicas_too_early(self):
        await self.add_replicas()
        async with asyncio.timeout(180):
            while ADVICE not in await self.namespace.kubectl("describe", "pods"):
                await asyncio.sleep(2)

    async def add_database(self):
        await self.namespace.kubectl("delete", "deployment", "agent-replicas")
        await self._apply("one-replica")

    async def add_replicas(self):
        await self._apply("many-replicas")

    async def _apply(self, overlay):
        text = json.dumps(self.changes | {"resources": [f"example/{overlay}"]})
        (self.folder / "kustomization.yaml").write_text(text)
        await self.namespace.kubectl("apply", "--kustomize", self.folder)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("kind", [Helm, Kustomize])
async def test_no_request_is_lost_and_no_conversation_forgets(
    kind, namespace, image, ledger, broker, database, mesh, tmp_path, capsys
):
    settings = {"SOLACE_BROKER_URL": broker.relay.url, "LEDGER": ledger.address}
    tool, kubectl = kind(namespace, image, settings, tmp_path), namespace.kubectl
    await namespace.provide_volume("agent-state", tmp_path / "volume")
    await namespace.set_secret("agent-secrets")
    await tool.install()
    pods = await namespace.settled(1)

    async def crash():
        ledger.crash_next = True
        await until(lambda: not ledger.crash_next)

    async def update():
        await kubectl("rollout", "restart", "deployment/agent")

    async def downtime():
        await kubectl("scale", "deployment/agent", "--replicas=0")
        await namespace.settled(0)
        await asyncio.sleep(10)
        await kubectl("scale", "deployment/agent", "--replicas=1")

    async def move():
        await namespace.set_secret("agent-secrets", SAM_DATABASE_URL=database.url)
        await tool.add_replicas_too_early()
        await tool.add_database()
        await kubectl("rollout", "status", "deployment/agent", "--timeout=300s")
        await kubectl("delete", "configmap", "agent-on-volume")

    async with Load(mesh).running() as load:
        await until(lambda: len(load.requests) > 12)
        for phase in (crash, update, downtime, move, tool.add_replicas):
            load.phase, before = phase.__name__, len(load.requests)
            await phase()
            count = 3 if phase == tool.add_replicas else 1
            pods = await namespace.settled(count, gone=() if phase is crash else pods)
            await load.caught_up()
            with capsys.disabled():
                sent = len(load.requests) - before
                print(f"\n{kind.__name__}, {load.phase}: sent {sent}", end="", flush=True)

    assert not (problems := "\n".join(load.problems(ledger))), problems
    assert [run.step for run in ledger.runs[ledger.crashed]] == [0, 1, 1, 2]
    assert "Bound" in await kubectl("get", "persistentvolumeclaim", "agent-state")
