"""Pods come and go. The scripts' own logs are the proof; status must agree with them."""

import pytest

from tests.support.commands import ONE_POD_PER_NODE, WAIT_FOR_GO, by_worker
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
    assert header.split() == ["NAME", "PHASE", "REPLICAS", "WORLD", "ROUND", "RESTARTS", "AGE"]
    assert row.split()[1:6] == ["Running", "2", "4", "1", "0"]

    job.finish()
    job.kubectl("wait", f"ejob/{job.name}", "--for=condition=Succeeded")
    wait_for(lambda: [pod["status"]["phase"] for pod in job.pods().values()] == ["Succeeded"] * 2)
    wait_for(lambda: not job.pods("coordinator"))
    assert '"event": "end"' in job.logs(second)
    assert [event["reason"] for event in job.events()] == ["Starting", "Started", "Succeeded"]


def test_m1_a_deleted_worker_is_replaced(new_job):
    job = new_job(minReplicas=1).apply()
    survivor, victim = job.trains(2)
    job.delete_pod(victim)
    assert job.causes(2)[1] == "PodLost"
    replacement = f"{job.name}-worker-2"
    wait_for(lambda: job.lines("step", pod=replacement))
    assert job.trains(2) == [survivor, replacement]
    assert job.resumed_without_loss()
    job.assert_free(survivor)
    assert [event["message"].split(".")[0] for event in job.events("Disrupted")] == [f"{victim} was deleted"]


def test_m2_scaling_down_removes_only_the_newest(new_job):
    job = new_job(replicas=3).apply()
    *survivors, newest = job.trains(3)
    job.scale(2)
    assert job.trains(2) == survivors
    assert job.resumed_without_loss()
    wait_for(lambda: newest not in job.pods())
    assert sorted(job.pods()) == survivors
    assert job.causes(2) == ["Started", "ScaledDown"]
    job.assert_free(*survivors)


@pytest.mark.thorough
def test_m3_a_survivor_takes_rank_zero(new_job):
    job = new_job(replicas=3, minReplicas=2).apply()
    leader, *survivors = job.trains(3)
    job.cluster.signal(job.pods()[leader], "STOP")  # so that it cannot say goodbye
    job.delete_pod(leader, "--grace-period=1")
    wait_for(lambda: job.lines("step", pod=f"{job.name}-worker-3"))
    assert job.trains(3)[:2] == survivors
    assert job.resumed_without_loss()
    job.assert_free(*survivors)


@pytest.mark.parametrize("policy", ["Always", "Never"])
@pytest.mark.thorough
def test_m4_a_worker_that_returns(new_job, policy):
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


def test_policy_never_fails_below_the_minimum(new_job):
    job = new_job(rejoin={"policy": "Never"}).apply()
    survivor, victim = job.trains(2)
    job.delete_pod(victim)
    job.reaches("Failed", reason="BelowMinimum")
    wait_for(lambda: {name: pod["status"]["phase"] for name, pod in job.pods().items()} == {survivor: "Failed"})
    assert '"event": "step"' in job.logs(survivor)


@pytest.mark.thorough
def test_m5_newcomers_enter_together(new_job):
    job = new_job(replicas=4, minReplicas=2, container=by_worker({5: WAIT_FOR_GO}))
    job.apply(rejoin={"settleSeconds": 120})
    before = job.trains(4)
    job.apply(replicas=6)
    wait_for(lambda: "Settling" in [pod["reason"] for pod in job.rendezvous["waiting"]])
    assert job.trains(4) == before
    (job.folder / "go").touch()
    assert job.trains(6)[:4] == before
    assert job.groups() == [4, 6]
    assert job.causes(2) == ["Started", "ScaledUp"]


def test_m6_a_pending_pod_holds_up_nobody(new_job):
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


def test_m7_below_the_minimum_the_job_waits(new_job):
    job = new_job(container=by_worker({1: WAIT_FOR_GO}), rejoin={"settleSeconds": 0}).apply()
    job.reaches("Running", "False", reason="BelowMinimum", message="1 of the 2 pods needed can join")
    reasons = wait_for(lambda: job.rendezvous["waiting"])
    assert [pod["reason"] for pod in reasons] == ["BelowMinimum", "Starting"]
    assert not job.lines("start")
    (job.folder / "go").touch()
    job.assert_free(*job.trains(2))
    assert sorted(job.pods()) == [f"{job.name}-worker-0", f"{job.name}-worker-1"]


def test_the_wait_below_the_minimum_can_be_limited(new_job):
    job = new_job(pod={"nodeSelector": {"no": "such-node"}}, rendezvous={"timeoutSeconds": 2}).apply()
    assert "node affinity/selector" in job.reaches("Failed", reason="RendezvousTimeout")["message"]
    wait_for(lambda: not job.pods() and not job.pods("coordinator"))


def test_m8_replicas_outside_the_bounds_are_refused(new_job):
    job = new_job(minReplicas=2, maxReplicas=3).apply()
    members = job.trains(2)
    assert "replicas must not be above maxReplicas" in job.scale(4, check=False).stderr
    assert "replicas must not be below minReplicas" in job.scale(1, check=False).stderr
    edit = job.kubectl("patch", f"ejob/{job.name}", "--type=merge", '-p={"spec":{"replicas":9}}', check=False)
    assert "replicas must not be above maxReplicas" in edit.stderr
    assert job.trains(2) == members
    assert job.groups() == [2]


@pytest.mark.thorough
def test_m9_hostnames_need_not_resolve(new_job):
    """On the host's network, not even a pod's own name does."""
    job = new_job(pod={"hostNetwork": True}, container=ONE_POD_PER_NODE).apply()
    first, second = job.trains(2)
    look_up = f"import socket; socket.gethostbyname('{second}')"
    assert "gaierror" in job.kubectl("exec", first, "--", "python", "-c", look_up, check=False).stderr
    job.succeeds()


@pytest.mark.thorough
def test_cooldown_keeps_newcomers_waiting(new_job):
    job = new_job(replicas=1, minReplicas=1, rejoin={"cooldownSeconds": 3600}).apply()
    job.trains(1)
    job.scale(2)
    wait_for(lambda: [pod["reason"] for pod in job.rendezvous["waiting"]] == ["Cooldown"])
    job.trains(1)
    job.patch(rejoin={"cooldownSeconds": 0})
    job.trains(2)
    job.kubectl("wait", f"ejob/{job.name}", "--for=condition=Resizing=False")
