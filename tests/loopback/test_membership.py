"""Pods come and go. The scripts' own logs are the proof; status must agree with them."""

import pytest

from tests.support.commands import WAIT_FOR_GO, by_worker
from tests.support.waiting import wait_for


def test_a_deleted_worker_is_replaced(new_job):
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


def test_scaling_down_removes_only_the_newest(new_job):
    job = new_job(replicas=3).apply()
    *survivors, newest = job.trains(3)
    job.scale(2)
    assert job.trains(2) == survivors
    assert job.resumed_without_loss()
    wait_for(lambda: newest not in job.pods())
    assert sorted(job.pods()) == survivors
    assert job.causes(2) == ["Started", "ScaledDown"]
    job.assert_free(*survivors)


def test_a_survivor_takes_rank_zero(new_job):
    job = new_job(replicas=3, minReplicas=2).apply()
    leader, *survivors = job.trains(3)
    job.cluster.signal(job.pods()[leader], "STOP")  # so that it cannot say goodbye
    job.delete_pod(leader, grace_seconds=1)
    wait_for(lambda: job.lines("step", pod=f"{job.name}-worker-3"))
    assert job.trains(3)[:2] == survivors
    assert job.resumed_without_loss()
    job.assert_free(*survivors)


def test_policy_never_fails_below_the_minimum(new_job):
    job = new_job(rejoin={"policy": "Never"}).apply()
    survivor, victim = job.trains(2)
    job.delete_pod(victim)
    job.reaches("Failed", reason="BelowMinimum")
    wait_for(lambda: {name: pod["status"]["phase"] for name, pod in job.pods().items()} == {survivor: "Failed"})
    assert '"event": "step"' in job.logs(survivor)


def test_newcomers_enter_together(new_job, cluster):
    job = new_job(replicas=4, minReplicas=2)
    cluster.slow_pods.add(f"{job.name}-worker-5")
    job.apply(rejoin={"settleSeconds": 120})
    before = job.trains(4)
    job.apply(replicas=6)
    wait_for(lambda: "Settling" in [pod["reason"] for pod in job.rendezvous["waiting"]])
    assert job.trains(4) == before
    cluster.slow_pods.clear()
    assert job.trains(6)[:4] == before
    assert job.groups() == [4, 6]
    assert job.causes(2) == ["Started", "ScaledUp"]


def test_below_the_minimum_the_job_waits(new_job):
    job = new_job(container=by_worker({1: WAIT_FOR_GO}), rejoin={"settleSeconds": 0}).apply()
    job.reaches("Running", "False", reason="BelowMinimum", message="1 of the 2 pods needed can join")
    reasons = wait_for(lambda: job.rendezvous["waiting"])
    assert [pod["reason"] for pod in reasons] == ["BelowMinimum", "Starting"]
    assert not job.lines("start")
    (job.folder / "go").touch()
    job.assert_free(*job.trains(2))
    assert sorted(job.pods()) == [f"{job.name}-worker-0", f"{job.name}-worker-1"]


def test_cooldown_keeps_newcomers_waiting(new_job):
    job = new_job(replicas=1, minReplicas=1, rejoin={"cooldownSeconds": 3600}).apply()
    job.trains(1)
    job.scale(2)
    wait_for(lambda: [pod["reason"] for pod in job.rendezvous["waiting"]] == ["Cooldown"])
    job.trains(1)
    job.patch(rejoin={"cooldownSeconds": 0})
    job.trains(2)
    job.reaches("Resizing", "False")


@pytest.mark.parametrize("strategy", ["Restart", "Auto"])
def test_a_replacement_waits_for_the_survivors_first_step(new_job, strategy):
    job = new_job(minReplicas=1, resize={"strategy": strategy}).apply()
    survivor, victim = job.trains(2)
    job.order(0, "while not (FOLDER / 'go').exists(): time.sleep(0.05)", "start")
    job.delete_pod(victim, grace_seconds=0)
    wait_for(lambda: [pod["reason"] for pod in job.rendezvous["waiting"]] == ["MembersStarting"])
    (job.folder / "go").touch()
    assert job.trains(2)[0] == survivor
    assert job.causes(3) == ["Started", "PodLost", "PodJoined"]
    assert all(job.pauses(3))
