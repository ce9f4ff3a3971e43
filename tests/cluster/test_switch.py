"""From one pod on a temporary queue to replicas, while requests keep coming."""

import asyncio
import itertools
import json
import shutil

import pytest

from tests.support.exchange import until

from .kube import CHART


@pytest.fixture
def with_helm(namespace, image, ledger, broker):
    async def deploy(replicas):
        values = {
            "image": {"repository": f"{image}:current"},
            "broker": {"url": broker.relay.url},
            "env": {"LEDGER": ledger.address},
        }
        if replicas > 1:
            values["database"] = {"existingSecret": "agent-secrets", "urlKey": "SAM_DATABASE_URL"}
        await namespace.install(values | {"replicaCount": replicas})

    return deploy


@pytest.fixture
def with_kustomize(namespace, image, ledger, broker, tmp_path):
    shutil.copytree(CHART.parent / "examples/kubernetes", tmp_path / "example")
    settings = [f"SOLACE_BROKER_URL={broker.relay.url}", f"LEDGER={ledger.address}"]
    changes = {
        "images": [
            {"name": "registry.example.com/my-agent", "newName": image, "newTag": "current"}
        ],
        "configMapGenerator": [
            {"name": "agent-settings", "behavior": "merge", "literals": settings}
        ],
    }

    async def deploy(replicas):
        overlay = "example/many-replicas" if replicas > 1 else "example/one-replica"
        (tmp_path / "kustomization.yaml").write_text(json.dumps(changes | {"resources": [overlay]}))
        await namespace.kubectl("apply", "--kustomize", tmp_path)

    return deploy


@pytest.mark.timeout(900)
@pytest.mark.parametrize("tool", ["helm", "kustomize"])
async def test_no_request_runs_twice(
    tool, with_helm, with_kustomize, namespace, ledger, database, mesh, capsys
):
    deploy = with_helm if tool == "helm" else with_kustomize
    await namespace.set_secret("agent-secrets")
    await deploy(1)
    [single] = await namespace.settled(1)
    sent = {}

    async def send():
        for number in itertools.count():
            sent[f"request{number}"] = await mesh.send(f"request{number}")
            await asyncio.sleep(0.25)

    async with asyncio.TaskGroup() as tasks:
        sending = tasks.create_task(send())
        await until(lambda: any(each.replies for each in sent.values()))
        await namespace.set_secret("agent-secrets", SAM_DATABASE_URL=database.url)
        await deploy(3)
        await namespace.settled(3, gone=[single])
        before = len(sent)
        await until(lambda: len(sent) > before + 12)
        sending.cancel()
    await until(lambda: all(each.replies for each in [*sent.values()][before:]), 60)

    ran = [text for text in sent if ledger.runs[text]]
    assert list(filter(None, map(ledger.problem, ran))) == []
    assert [text for text, each in sent.items() if each.replies[1:]] == []
    pods = {run.pod for text in ran for run in ledger.runs[text]}
    assert single.name in pods and len(pods) > 1
    with capsys.disabled():  # between the two queues, nothing holds a request
        print(f"\n{tool}: sent {len(sent)}, of which {len(sent) - len(ran)} came in the gap")
