"""The chart under load on both transports, through the faults of a year."""

import asyncio
import time
from collections import Counter

import pytest

from tests.support.exchange import until
from tests.support.http import HttpCaller
from tests.support.mesh import new_id

from .kube import CHART, LAST_CHART
from .load import Load

REPLICAS = 3
OUTAGE_SECONDS = 25  # longer than a lease, and than the readiness probe takes to drop a pod
SECRET_SECONDS = 180  # the kubelet refreshes a mounted Secret about once a minute
# In the other phases a connection breaks, or a pod must answer 503.
WITHOUT_HTTP_RETRIES = ("start", "rolling_update", "broker_outage")


class Trial:
    """Each phase begins and ends with all pods ready."""

    def __init__(self, namespace, image, ledger, broker, database):
        self.namespace, self.ledger = namespace, ledger
        self.broker, self.database = broker, database
        self.password, self.tokens = new_id(), [new_id()]
        self.values = {
            "image": {"repository": image, "tag": "last-release", "pullPolicy": "Never"},
            "replicaCount": REPLICAS,
            "broker": {"url": broker.relay.url, "existingSecret": "agent"},
            "database": {"existingSecret": "agent"},
            "http": {"enabled": True, "existingSecret": "agent"},
            "service": {"type": "NodePort"},
            "env": {"LEDGER": ledger.address},
            "resources": {"requests": {"cpu": "100m"}},
        }
        self.pods = []

    async def install(self, mesh):
        await self._publish_secrets()
        self.broker.set_password(self.password)
        await self._roll_out(LAST_CHART)
        self.url = await self.namespace.url()
        await self._answers_with(self.tokens[0])  # the Service lags behind its pods
        self.load = Load(mesh, self.url, self.tokens[0])

    async def upgrade_from_last_release(self):
        self.values["image"]["tag"] = "current"
        await self._roll_out()

    async def rolling_update(self):
        self.values["podAnnotations"] = {"changed": "yes"}
        await self._roll_out()

    async def broker_outage(self):
        self.broker.relay.cut(refuse_for=float("inf"))
        await asyncio.sleep(OUTAGE_SECONDS)
        await self.load.caught_up("http")
        self.broker.relay.accept()
        await self._recover()

    async def database_outage(self):
        await asyncio.to_thread(self.database.server.stop)
        await asyncio.sleep(OUTAGE_SECONDS)
        await asyncio.to_thread(self.database.server.start)
        await self._recover()

    async def secret_rotation(self):
        self.password, self.tokens = new_id(), [new_id(), *self.tokens]
        self.broker.set_password(self.password)
        await asyncio.to_thread(self.database.login.rotate)
        await self._publish_secrets()
        # A pod gets all its secrets at once, so one that takes the new token has the rest.
        await self._answers_with(self.tokens[0])
        self.load.token = self.tokens[0]
        self.broker.relay.cut()
        await asyncio.to_thread(self.database.login.disconnect)
        await self._recover()

    async def forced_deletion(self):
        victim = self.pods[0]
        self.ledger.killed |= self.ledger.processes(victim.name)
        await self.namespace.kubectl("delete", "pod", victim.name, "--force", "--grace-period=0")
        self.pods = await self.namespace.settled(REPLICAS, gone=[victim])

    async def crash(self):
        """Even a deleted pod gets SIGTERM first, and may finish its work. This one cannot."""
        self.ledger.crash_next = True
        await until(lambda: not self.ledger.crash_next)
        await self.load.caught_up()
        self.pods = await self.namespace.settled(REPLICAS)
        assert sum(pod.restarts for pod in self.pods) == 1
        assert [run.step for run in self.ledger.runs[self.ledger.crashed]] == [0, 1, 1, 2]

    async def _publish_secrets(self):
        keys = {"password": self.password, "token": "\n".join(self.tokens)}
        await self.namespace.set_secret("agent", url=self.database.url, **keys)

    async def _roll_out(self, chart=CHART):
        await self.namespace.install(self.values, chart=chart)
        self.pods = await self.namespace.settled(REPLICAS, gone=self.pods)

    async def _recover(self):
        await self.load.caught_up()
        assert await self.namespace.settled(REPLICAS) == self.pods, "A pod was restarted."

    async def _answers_with(self, token):
        """Waits until the Service has led to each pod, and each has taken the token."""
        waiting, deadline = {pod.name for pod in self.pods}, time.monotonic() + SECRET_SECONDS
        while waiting:
            assert time.monotonic() < deadline, f"These pods do not take the token: {waiting}"
            text = new_id("probe-")
            async with HttpCaller(self.url, token) as caller:
                asking = asyncio.wait_for(caller.send(text, stream=False), 10)
                await asyncio.gather(asking, asyncio.sleep(1), return_exceptions=True)
            waiting -= {run.pod for run in self.ledger.runs[text]}

    def problems(self):
        yield from self.load.problems(self.ledger)
        for request in self.load.requests:
            for phase, reason in request.retries:
                if phase in WITHOUT_HTTP_RETRIES:
                    yield f"{phase}: {request.text} had to be sent again: {reason}"

    def summary(self, phase, again):
        requests = [each for each in self.load.requests if each.phase == phase]
        sent = Counter(each.transport for each in requests)
        retries = Counter(
            reason for each in self.load.requests for at, reason in each.retries if at == phase
        )
        return f"{phase}: sent {dict(sent)}, steps run again {again}, HTTP retries {dict(retries)}"


@pytest.mark.timeout(1800)
async def test_no_request_is_lost_or_run_twice(
    namespace, image, ledger, broker, database, mesh, capsys
):
    trial = Trial(namespace, image, ledger, broker, database)
    await trial.install(mesh)
    async with trial.load.running() as load:
        await until(lambda: len(load.requests) > 30)
        for phase in (
            trial.upgrade_from_last_release,
            trial.rolling_update,
            trial.broker_outage,
            trial.database_outage,
            trial.secret_rotation,
            trial.forced_deletion,
            trial.crash,
        ):
            load.phase, repeats = phase.__name__, ledger.repeats()
            await phase()
            await load.caught_up()
            with capsys.disabled():
                summary = trial.summary(load.phase, ledger.repeats() - repeats)
                print(f"\n{summary}", end="", flush=True)
    assert not (problems := "\n".join(trial.problems())), problems
