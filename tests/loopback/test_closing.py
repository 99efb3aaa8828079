"""Real torchrun agents close the rendezvous, or would have."""

import pytest

from tests.support.commands import WAIT_FOR_GO, by_worker, other_torch
from tests.support.job import SCRIPT
from tests.support.waiting import wait_for

STOCK = {"backend": "C10d"}
IMPATIENT = "flags=--rdzv-conf=join_timeout=3"


def closure(job):
    last = wait_for(lambda: job.rendezvous.get("lastClosed"))
    event = job.event("RendezvousClosed")
    assert event["type"] == ("Normal" if last["reason"] == "Finished" else "Warning")
    assert last["by"] in event["message"]
    return last


@pytest.mark.parametrize(("backend", "action"), [("C10d", "Reopened"), ("Managed", "KeptOpen")])
def test_an_agent_times_out(new_job, cluster, backend, action):
    # Worker 0 starts only once worker 1 waits, so that with the stock handler there is a victim.
    container = by_worker({0: f"{WAIT_FOR_GO}; {IMPATIENT}", 2: "until [ -e /job/rest ]; do sleep 0.1; done"})
    job = new_job(replicas=3, container=container, rendezvous={"backend": backend}).apply()
    job.reaches("Running", "False", message="1 of the 3 pods needed can join")
    cluster.scale_operator(0)  # or it might reopen the rendezvous before the victim looks
    try:
        (job.folder / "go").touch()
        wait_for(lambda: backend == "Managed" or job.pods()[f"{job.name}-worker-1"]["status"]["phase"] == "Failed")
    finally:
        cluster.scale_operator(2)
    last = closure(job)
    assert (last["by"], last["reason"], last["action"]) == (f"{job.name}-worker-0", "JoinTimeout", action)
    (job.folder / "rest").touch()
    members = job.trains(3)
    assert (f"{job.name}-worker-1" in members) == (backend == "Managed")
    job.reaches("RendezvousClosed", "False", reason=action)
    job.succeeds()
    assert job.rendezvous["lastClosed"] == last
    assert len(job.events("RendezvousClosed")) == 1
    assert job.status["restarts"] == 0


def test_an_agent_spends_its_restarts(new_job):
    job = new_job(rendezvous=STOCK, container={"command": ["torchrun", "--max-restarts=1", SCRIPT]}).apply()
    _, culprit = job.trains(2)
    job.order(1, "raise ValueError('first')")
    wait_for(lambda: len(job.groups()) == 2)
    assert "lastClosed" not in job.rendezvous  # the user's one restart was honoured
    job.order(job.trains(2).index(culprit), "raise ValueError('the loss is NaN')")
    last = closure(job)
    assert (last["by"], last["reason"], last["action"]) == (culprit, "RestartsExhausted", "Reopened")
    assert last["message"].endswith("ValueError: the loss is NaN")
    assert culprit not in job.trains(2)
    assert job.resumed_without_loss()
    job.succeeds()
    assert job.rendezvous["lastClosed"] == last
    assert job.status["restarts"] == 1
    assert job.status["lastFailure"]["pod"] == culprit


@pytest.mark.parametrize("backend", ["C10d", "Managed"])
def test_torch_2_6_closes_on_sigterm(new_job, cluster, backend):
    job = new_job(minReplicas=1, rendezvous={"backend": backend}, **other_torch(cluster, "2.6")).apply()
    survivor, leaver = job.trains(2)
    assert job.lines("start")[0]["torch"].startswith("2.6")
    job.scale(1)
    if backend == "C10d":
        last = closure(job)
        assert (last["by"], last["reason"], last["action"]) == (leaver, "Terminated", "Reopened")
        job.trains(1)
    else:
        assert job.trains(1) == [survivor]
        job.assert_free(survivor)
        assert "lastClosed" not in job.rendezvous
    assert job.resumed_without_loss()
    job.succeeds()


def test_on_closed_fail(new_job):
    job = new_job(container=by_worker({0: IMPATIENT, 1: WAIT_FOR_GO}), rendezvous={**STOCK, "onClosed": "Fail"}).apply()
    failed = job.reaches("Failed", reason="RendezvousClosed")
    assert failed["message"].startswith(f"{job.name}-worker-0 closed the rendezvous when it timed out")
    last = closure(job)
    assert (last["reason"], last["action"]) == ("JoinTimeout", "JobFailed")
    assert job.condition("RendezvousClosed")["status"] == "True"
    assert "RendezvousTimeoutError" in job.logs(last["by"])


@pytest.mark.parametrize("backend", ["C10d", "Managed"])
def test_a_worker_arrives_after_the_end(new_job, backend):
    # The second worker ignores our request to stop, and so gets as far as the closed rendezvous.
    late = f"trap '' TERM; {WAIT_FOR_GO}; torchrun {SCRIPT}; echo done: $?; exit"
    command = by_worker({1: late})
    job = new_job(minReplicas=1, container=command, rendezvous={"backend": backend}, rejoin={"settleSeconds": 0})
    (first,) = job.apply().trains(1)
    latecomer = f"{job.name}-worker-1"
    job.succeeds()
    (job.folder / "go").touch()
    last = closure(job)
    assert (last["by"], last["reason"], last["action"]) == (first, "Finished", "JobFinished")
    assert last["message"].startswith(f"{latecomer} came too late")
    wait_for(lambda: "done: 1" in job.logs(latecomer))
    assert "RendezvousClosedError" in job.logs(latecomer)
    assert ("The job has succeeded" in job.logs(latecomer)) == (backend == "Managed")
    assert not job.lines("start", pod=latecomer)
