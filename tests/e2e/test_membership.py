"""Pods come and go. The scripts' own logs are the proof; status must agree with them."""

import pytest

from tests.support.commands import ONE_POD_PER_NODE
from tests.support.waiting import wait_for


def test_two_pods_train_and_succeed(new_job):
    job = new_job(nprocPerNode=2).apply()
    first, second = f"{job.name}-worker-0", f"{job.name}-worker-1"
    assert job.trains(4) == [first, first, second, second]
    job.kubectl("wait", f"ejob/{job.name}", "--for=condition=Running")
    assert job.rendezvous == {
        "endpoint": f"{job.name}-rendezvous.default.svc:29400",
        "handler": "Managed",
        "round": 1,
        "worldSize": 4,
        "members": [{"pod": first, "ranks": "0-1"}, {"pod": second, "ranks": "2-3"}],
        "waiting": [],
    }
    header, row = job.kubectl("get", f"ejob/{job.name}").stdout.splitlines()
    assert (
        " ".join(header.split()) == "NAME PHASE REPLICAS WORLD ROUND RESTARTS STEP OF STEPS/S LOSS USEFUL% PROBLEM AGE"
    )
    assert row.split()[1:6] == ["Running", "2", "4", "1", "0"]

    job.finish()
    job.kubectl("wait", f"ejob/{job.name}", "--for=condition=Succeeded")
    wait_for(lambda: [pod["status"]["phase"] for pod in job.pods().values()] == ["Succeeded"] * 2)
    wait_for(lambda: not job.pods("coordinator"))
    assert '"event": "end"' in job.logs(second)
    assert [event["reason"] for event in job.events()] == ["Starting", "Started", "Succeeded"]


@pytest.mark.parametrize("policy", ["Always", "Never"])
def test_a_worker_that_returns(new_job, policy):
    job = new_job(minReplicas=1, rejoin={"policy": policy}).apply()
    stayer, traveller = job.trains(2)
    pod = job.pods()[traveller]
    job.cluster.drop_packets(pod)
    assert job.trains(1) == [stayer]
    job.cluster.restore_packets(pod)
    if policy == "Always":
        assert job.trains(2) == [stayer, traveller]
        assert job.resumed_without_loss()
        assert "RendezvousClosedError" not in job.logs(traveller)
    else:
        wait_for(lambda: list(job.pods()) == [stayer])
        assert job.trains(1) == [stayer]
        assert job.groups() == [2, 1]
    job.assert_free(stayer)
    assert "lastClosed" not in job.rendezvous


def test_a_pending_pod_holds_up_nobody(new_job):
    job = new_job(replicas=4, minReplicas=2, container=ONE_POD_PER_NODE, rejoin={"settleSeconds": 600}).apply()
    members = job.trains(3)
    (waiting,) = wait_for(lambda: job.reaches("Running") and job.rendezvous["waiting"])
    assert waiting["reason"] == "Unschedulable"
    assert "free ports" in waiting["message"]
    job.reaches("Degraded", reason="Unschedulable")

    job.patch(replicas=3)
    wait_for(lambda: sorted(job.pods()) == sorted(members))
    job.reaches("Degraded", "False")
    assert job.trains(3) == members
    assert job.groups() == [3]


def test_the_wait_below_the_minimum_can_be_limited(new_job):
    job = new_job(pod={"nodeSelector": {"no": "such-node"}}, rendezvous={"timeoutSeconds": 2}).apply()
    assert "node affinity/selector" in job.reaches("Failed", reason="RendezvousTimeout")["message"]
    wait_for(lambda: not job.pods() and not job.pods("coordinator"))


def test_replicas_outside_the_bounds_are_refused(new_job):
    job = new_job(minReplicas=2, maxReplicas=3).apply()
    members = job.trains(2)
    assert "replicas must not be above maxReplicas" in job.scale(4, check=False).stderr
    assert "replicas must not be below minReplicas" in job.scale(1, check=False).stderr
    edit = job.kubectl("patch", f"ejob/{job.name}", "--type=merge", '-p={"spec":{"replicas":9}}', check=False)
    assert "replicas must not be above maxReplicas" in edit.stderr
    assert job.trains(2) == members
    assert job.groups() == [2]


def test_hostnames_need_not_resolve(new_job):
    """On the host's network, not even a pod's own name does."""
    job = new_job(pod={"hostNetwork": True}, container=ONE_POD_PER_NODE).apply()
    first, second = job.trains(2)
    look_up = f"import socket; socket.gethostbyname('{second}')"
    assert "gaierror" in job.kubectl("exec", first, "--", "python", "-c", look_up, check=False).stderr
    job.succeeds()
