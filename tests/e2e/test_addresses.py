"""With hostNetwork, no policy guards the coordinator. It must tell the job's pods from others by itself."""

import base64

import pytest

from elasticjob.protocol import wire
from elasticjob.protocol.messages import VERSION, Hello
from tests.support.job import SCRIPT
from tests.support.stranger import stranger
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def call(cluster):
    with stranger(cluster) as call:
        yield call


def beside_its_coordinator(new_job, cluster, name, container=None, rendezvous=None):
    """There, kube-proxy gives a worker's calls the address of the pods' bridge."""
    node = {"nodeSelector": {"kubernetes.io/hostname": cluster.nodes()[0]}}
    rendezvous = {"coordinator": node, **(rendezvous or {})}
    return new_job(name, replicas=1, pod={"hostNetwork": True, **node}, container=container, rendezvous=rendezvous)


@pytest.mark.parametrize(
    "settings",
    [{"rendezvous": {"backend": "C10d"}}, {"container": {"command": None, "args": ["torchrun", SCRIPT]}}],
    ids=["hook", "no-hook"],
)
def test_the_store_admits_only_the_jobs_pods(new_job, cluster, call, settings, request):
    job = beside_its_coordinator(new_job, cluster, f"store-{request.node.callspec.id}", **settings).apply()
    job.trains(1)
    assert call(job.coordinator()["status"]["podIP"], 29400) == "closed"


def test_a_managed_job_refuses_its_own_token_from_elsewhere(new_job, cluster, call):
    job = beside_its_coordinator(new_job, cluster, "own-token").apply()
    (pod,) = job.trains(1)
    first = job.coordinator()
    secret = cluster.get(f"/api/v1/namespaces/default/secrets/{job.name}-runtime-{job.uid[:8]}")
    hello = wire.encode(Hello(VERSION, base64.b64decode(secret["data"]["token"]).decode(), pod)).decode()
    assert f"and pod {pod} has not made it" in call(first["status"]["podIP"], 29401, hello)
    assert call(first["status"]["podIP"], 29400) == "blocked"

    job.delete_coordinator()
    wait_for(lambda: (now := job.coordinator()) and now["metadata"]["uid"] != first["metadata"]["uid"])
    job.succeeds()
    assert job.rendezvous["round"] == len(job.lines("start")) == 1
