"""The reconciler's own duties, on objects in memory: the order of its writes, and what it does when one fails."""

import asyncio
import contextlib
import json

import pytest

from elasticjob.protocol.messages import Member, View
from elasticjob_api import client, last_lines
from elasticjob_api.client import ApiError, path, resource
from elasticjob_operator.controller import logs, reconciler
from elasticjob_operator.resources.common import Config
from tests.support.job import manifest
from tests.support.memory_api import MemoryApi

JOB, PODS = path(client.JOB, "default", "demo"), path(client.POD, "default")


class Passes:
    """Each pass is run by hand, with the watches caught up."""

    def __init__(self, **settings):
        self.api = MemoryApi()
        body = self.api.request("POST", JOB.rpartition("/")[0], manifest("demo", **settings))
        self.reconciler = reconciler.Reconciler(self.api.client(), Config("key"), body, lambda: None)
        self.reconciler._task.cancel()
        self.api.watchers.append(self._on_event)

    def _on_event(self, event):
        if event["object"]["kind"] == "Pod":
            self.reconciler.on_pod(event["object"], event["type"] == "DELETED")
        elif event["object"]["kind"] == "ElasticJob":
            self.reconciler.on_job(event["object"])

    async def again(self, times=1):
        """Returns the writes."""
        self.api.calls.clear()
        for _ in range(times):
            await self.reconciler._reconcile()
        return [(method, url.split("/default/")[1]) for method, url in self.api.calls if method != "GET"]

    def all(self, kind):
        return [body for body in self.api.objects.values() if body["kind"] == kind]

    def show_container(self, name, state, phase):
        status = {"phase": phase, "containerStatuses": [{"name": "trainer", "state": state}]}
        self.api.request("PATCH", f"{PODS}/{name}", {"status": status})

    def fail_calls(self, ending, error):
        def refuse(method, url):
            if url.endswith(ending):
                raise error

        self.api.before_call = refuse

    @property
    def status(self):
        return self.api.objects[JOB]["status"]


@pytest.fixture
def run():
    def in_a_loop(scenario, **settings):
        async def main():
            job = Passes(**settings)
            with contextlib.closing(job.reconciler):
                await scenario(job)

        asyncio.run(main())

    return in_a_loop


def test_status_is_saved_first_and_pods_are_made_last(run):
    async def scenario(job):
        kinds = [url.split("/")[0] for _, url in await job.again()]
        support = ["services", "networkpolicies", "networkpolicies", "secrets", "configmaps"]
        assert kinds == ["elasticjobs", "events", "events", *support, "pods", "pods", "pods"]
        await job.again()
        job.reconciler._resync_at = 0
        assert await job.again() == []

    run(scenario)


def test_nothing_is_done_while_status_cannot_be_saved(run):
    async def scenario(job):
        job.fail_calls("/status", ApiError(409, "modified"))
        with pytest.raises(ApiError):
            await job.again()
        assert not job.all("Pod") + job.all("Event")

    run(scenario)


def test_a_refused_pod_is_reported_and_tried_again_later(run):
    async def scenario(job):
        await job.again()
        job.api.request("PATCH", JOB, {"spec": {"replicas": 50}})
        job.api.before_call = lambda method, url: (method, url) == ("POST", PODS) and refuse()
        await job.again(2)
        assert "Not training: Pod demo-worker-2 was refused: exceeded quota" in job.status["brief"]
        job.reconciler._create_at += 60  # the first back-off is shorter than a pass on a busy machine
        assert await job.again() == []
        job.api.before_call, job.reconciler._create_at = lambda *_: None, 0
        await job.again()
        assert len(job.all("Pod")) == 51

    def refuse():
        raise ApiError(403, "exceeded quota")

    run(scenario)


@pytest.mark.parametrize(("recovers", "restarts"), [(True, 0), (False, 1)])
def test_a_pod_is_not_judged_until_its_log_is_read_or_given_up(run, monkeypatch, recovers, restarts):
    class CoordinatorClient:
        pod_uid, outage, view = None, None, View("C10d", 1, [Member("demo-worker-0", 1)], running=True)
        send_intent = close = lambda *_: None

    async def scenario(job):
        await job.again(2)
        job.reconciler._coordinator, CoordinatorClient.pod_uid = (
            CoordinatorClient(),
            job.all("Pod")[0]["metadata"]["uid"],
        )
        job.api.read_log = lambda pod: "torch.distributed.elastic.rendezvous.api.RendezvousConnectionError"
        job.fail_calls("/log", ApiError(500, "no route to the kubelet"))
        job.show_container("demo-worker-0", {"terminated": {"exitCode": 1}}, "Failed")
        await job.again(2)
        assert (job.status["restarts"], len(job.all("Pod"))) == (0, 3)
        if recovers:
            job.api.before_call = lambda *_: None
        else:
            monkeypatch.setattr(logs, "_GIVE_UP_SECONDS", 0)
        assert ("DELETE", "pods/demo-worker-0") in await job.again()
        assert job.status["restarts"] == restarts

    run(scenario)


def test_support_objects_follow_the_spec_and_edits_by_others_are_undone(run):
    async def scenario(job):
        await job.again(2)
        job.api.request("PATCH", path(resource("v1", "Service"), "default", "demo-rendezvous"), {"spec": {"ports": []}})
        job.api.request("PATCH", JOB, {"spec": {"template": {"spec": {"hostNetwork": True}}}})
        await job.again(2)
        assert "from" not in job.all("NetworkPolicy")[0]["spec"]["ingress"][0]
        assert len(job.all("Service")[0]["spec"]["ports"]) == 2

    run(scenario)


def test_the_secret_is_made_again_for_a_pod_that_misses_it(run):
    async def scenario(job):
        await job.again(2)
        (secret,) = job.all("Secret")
        job.api.request("DELETE", path(resource("v1", "Secret"), "default", secret["metadata"]["name"]))
        job.show_container("demo-worker-1", {"waiting": {"reason": "CreateContainerConfigError"}}, "Pending")
        await job.again(2)
        assert [each["stringData"] for each in job.all("Secret")] == [secret["stringData"]]
        assert await job.again() == []

    run(scenario)


def test_last_lines_are_read_before_they_are_lost(run):
    """Worker 0 has rank 0, and vanishes with no notice. Worker 1 is evicted, and the operator deletes it."""

    async def scenario(job):
        await job.again(2)
        job.api.read_log = lambda pod: f"2030-01-01T00:00:00Z said by {pod['metadata']['name']}\n"
        for name in ("demo-worker-0", "demo-worker-1"):
            job.show_container(name, {"running": {}}, "Running")
        members = [{"pod": "demo-worker-0", "ranks": "0"}]
        job.api.request("PATCH", JOB, {"status": {"rendezvous": {"members": members}}})
        await job.again()
        await asyncio.gather(*job.reconciler._last_lines._tasks)
        job.api.request("DELETE", f"{PODS}/demo-worker-0", {"gracePeriodSeconds": 0})
        job.show_container("demo-worker-1", {"terminated": {"exitCode": 137}}, "Failed")
        job.api.request("PATCH", f"{PODS}/demo-worker-1", {"status": {"reason": "Evicted"}})
        assert ("DELETE", "pods/demo-worker-1") in await job.again()
        while tasks := job.reconciler._last_lines._tasks:
            await asyncio.wait(tasks)
        kept = last_lines.from_data(next(each["data"] for each in job.all("ConfigMap") if "data" in each))
        assert {pod: (entry.lines[0].split()[-1], entry.has_end) for pod, entry in kept.items()} == {
            "demo-worker-0": ("demo-worker-0", False),
            "demo-worker-1": ("demo-worker-1", True),
        }
        assert json.loads(job.status["ledgerLine"])["started"] == "0-1"

    run(scenario)
