"""A namespace of its own on the cluster that kubectl and helm are set up for."""

import asyncio
import json
import socket
import time
from collections import namedtuple

from tests.support import ROOT
from tests.support.mesh import new_id

CHART = ROOT / "chart"
LAST_CHART = CHART.parent / ".cache/last-release/chart"  # the Makefile unpacks it

Pod = namedtuple("Pod", "name ready restarts")


class Namespace:
    def __init__(self):
        self.name = new_id("sam-test-")[:20]

    async def __aenter__(self):
        nodes = await self._get("nodes")
        addresses = nodes["items"][0]["status"]["addresses"]
        self.node = next(each["address"] for each in addresses if each["type"] == "InternalIP")
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((self.node, 9))  # sends nothing, but picks a route
            self.host = probe.getsockname()[0]  # where the pods find this machine
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        await self._apply(kind="Namespace", metadata={"name": self.name, "labels": labels})
        return self

    async def __aexit__(self, *_):
        await self.kubectl("delete", "namespace", self.name, "--wait=false")
        await self.kubectl("delete", "pv", self.name, "--wait=false", "--ignore-not-found")

    async def kubectl(self, *arguments, **options):
        return await self._run("kubectl", *arguments, **options)

    async def install(self, values, *flags, chart=CHART):
        arguments = ["upgrade", "--install", "agent", chart, "--values=-", *flags]
        await self._run("helm", *arguments, given=values)

    async def provide_volume(self, claim, folder):
        """Without a storage class, the claim gets a folder, and the node must be this machine."""
        if (await self._get("storageclasses"))["items"]:
            return
        folder.mkdir()
        any_node = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}
        spec = {
            "local": {"path": str(folder)},  # unlike a hostPath, it follows fsGroup as a disk does
            "nodeAffinity": {"required": {"nodeSelectorTerms": [any_node]}},
            "claimRef": {"namespace": self.name, "name": claim},
            "capacity": {"storage": "8Gi"},
            "accessModes": ["ReadWriteOnce"],
        }
        await self._apply(kind="PersistentVolume", metadata={"name": self.name}, spec=spec)

    async def set_secret(self, name, **keys):
        await self._apply(kind="Secret", metadata={"name": name}, stringData=keys)

    async def url(self):
        """The agent's Service, which the values make a NodePort."""
        [port] = (await self._get("service/agent"))["spec"]["ports"]
        return f"http://{self.node}:{port['nodePort']}"

    async def pods(self):
        found = []
        for pod in (await self._get("pods"))["items"]:
            [status] = pod["status"].get("containerStatuses") or [{}]
            ready = status.get("ready", False) and "deletionTimestamp" not in pod["metadata"]
            found.append(Pod(pod["metadata"]["name"], ready, status.get("restartCount", 0)))
        return found

    async def settled(self, count, gone=(), timeout=300):
        """Waits until there are `count` pods, all ready and none of those that should be `gone`."""
        deadline, gone = time.monotonic() + timeout, {pod.name for pod in gone}
        while True:
            pods = await self.pods()
            if len(pods) == count and all(pod.ready and pod.name not in gone for pod in pods):
                return pods
            assert time.monotonic() < deadline, f"The pods did not settle: {pods}"
            await asyncio.sleep(2)

    async def describe(self):
        parts = [await self.kubectl("get", kind) for kind in ("pods", "events")]
        for pod in await self.pods():
            parts += [pod.name, await self.kubectl("logs", pod.name, "--tail=60", check=False)]
        return "\n".join(parts)

    async def _get(self, what):
        return json.loads(await self.kubectl("get", what, "--output=json"))

    async def _apply(self, **resource):
        await self.kubectl("apply", "--filename=-", given={"apiVersion": "v1", **resource})

    async def _run(self, program, *arguments, given=None, check=True):
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            program, f"--namespace={self.name}", *arguments, stdin=pipe, stdout=pipe, stderr=pipe
        )
        output, errors = await process.communicate(json.dumps(given).encode() if given else b"")
        assert process.returncode == 0 or not check, f"{program} {arguments}: {errors.decode()}"
        return output.decode()
