"""Jobs under a real Kueue. Each pod asks for 10m of CPU, so a quota of 30m is three pods."""

import json
import os
from pathlib import Path

import pytest

from tests.support.commands import tracked
from tests.support.job import merged
from tests.support.kueue import API, QUEUE_LABEL, RECOVERY_SECONDS, add_queue, reserved_cpu, running_kueue
from tests.support.priorities import LOW, other_job, priority_classes
from tests.support.reference import assert_no_step_was_lost
from tests.support.waiting import wait_for

ONE_SHARE = {"resources": {"requests": {"cpu": "10m"}}}


@pytest.fixture(scope="module", autouse=True)
def kueue(cluster, tmp_path_factory):
    binary, source = os.environ.get("KUEUE_BINARY"), os.environ.get("KUEUE_SOURCE")
    if not (binary and source):
        pytest.skip("needs Kueue: set KUEUE_BINARY to its program, and KUEUE_SOURCE to the checkout that it is from")
    if (cluster.state / "run/provider").read_text().strip() != "namespaces":
        pytest.skip("only the namespaces cluster's API server can reach a Kueue on loopback")
    with running_kueue(cluster, Path(binary), Path(source), tmp_path_factory.mktemp("kueue")):
        yield


def queued_job(new_job, name, queue, **spec):
    job = new_job(name, **merged(tracked(), {"container": ONE_SHARE, **spec}))
    job.manifest["metadata"]["labels"] = {QUEUE_LABEL: queue}
    return job


def holds(cluster, queue, cpu):
    wait_for(lambda: reserved_cpu(cluster, queue) == cpu, f"{cpu} of quota in use")


def test_borrowed_quota_is_given_back_with_no_step_lost(new_job, cluster):
    add_queue(cluster, "ours", "20m", cohortName="all")
    add_queue(cluster, "theirs", "10m", cohortName="all", preemption={"reclaimWithinCohort": "Any"})
    with priority_classes(cluster):
        job = queued_job(new_job, "borrows", "ours", replicas=3, minReplicas=2, surplus={"priorityClassName": LOW})
        *minimum, _ = job.apply().trains(3)
        with other_job(cluster, 1, ONE_SHARE, {QUEUE_LABEL: "theirs"}):
            assert job.trains(2) == minimum
            assert "Preempted" in job.event("Disrupted")["message"]
            wait_for(lambda: [pod["reason"] for pod in job.rendezvous["waiting"]] == ["Queued"])
            # No quota is free now, so only the place in the group can take this pod's replacement.
            job.delete_pod(minimum[0])
            wait_for(lambda: job.trains(2)[0] == minimum[1], "a round with the replacement")
        assert job.trains(3)[0] == minimum[1]
        job.assert_free(minimum[1])
        assert_no_step_was_lost(job)
    holds(cluster, "ours", "0")


def test_a_job_that_has_shrunk_trains_on_past_the_wait_for_ready_pods(new_job, cluster):
    def conditions():
        workload = cluster.get(f"/apis/{API}/namespaces/default/workloads/shrinks-{job.uid[:6]}-1")
        return {each["type"]: each["status"] for each in workload["status"]["conditions"]}

    add_queue(cluster, "shrinks", "20m")
    job = queued_job(new_job, "shrinks", "shrinks", replicas=2, minReplicas=2).apply()
    stayer, _ = job.trains(2)
    wait_for(lambda: conditions().get("PodsReady") == "True")
    job.patch(minReplicas=1, replicas=1)
    holds(cluster, "shrinks", "10m")
    past_the_timeout = job.lines("step")[-1]["time"] + RECOVERY_SECONDS + 3
    wait_for(lambda: job.lines("step")[-1]["time"] > past_the_timeout, "steps after the timeout")
    assert job.trains(1) == [stayer]
    assert (conditions()["PodsReady"], conditions().get("Evicted")) == ("True", None)
    assert_no_step_was_lost(job)
    holds(cluster, "shrinks", "0")
    job.delete()
    wait_for(lambda: not job.pods(), "Kueue to let go of a deleted job's pods")


def test_two_jobs_that_each_need_most_of_the_quota_take_turns(new_job, cluster):
    def stop_policy(policy):
        patch = json.dumps({"spec": {"stopPolicy": policy}})
        cluster.kubectl("patch", "clusterqueue/shared", "--type=merge", "-p", patch)

    add_queue(cluster, "shared", "30m")
    stop_policy("Hold")
    jobs = [queued_job(new_job, name, "shared", replicas=2, minReplicas=2).apply() for name in ("one", "two")]
    for job in jobs:
        job.reaches("Running", "False", reason="Queued")
    stop_policy("None")

    def admitted(job):
        return sum(not pod["spec"].get("schedulingGates") for pod in job.pods().values())

    wait_for(lambda: any(map(admitted, jobs)))
    second, first = sorted(jobs, key=admitted)
    first.trains(2)
    assert (admitted(second), reserved_cpu(cluster, "shared")) == (0, "20m")

    # A job that shrinks below the size of its group gives that quota back.
    first.patch(minReplicas=1, replicas=1)
    second.trains(2)
    assert_no_step_was_lost(first)

    # Kueue evicts a whole group. The job saves, queues again, and goes on from that step.
    stop_policy("HoldAndDrain")
    second.reaches("Running", "False", reason="Queued")
    holds(cluster, "shared", "0")
    stop_policy("None")
    second.trains(2)
    steps = second.step_numbers()
    assert steps == list(range(1, len(steps) + 1))

    second.delete()
    holds(cluster, "shared", "0")
    wait_for(lambda: not second.pods(), "Kueue to let go of a deleted job's pods")
