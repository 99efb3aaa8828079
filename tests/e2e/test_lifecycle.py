from tests.support.commands import WAIT_FOR_GO, by_worker
from tests.support.waiting import wait_for


def owned(job):
    kinds = "pods,services,configmaps,secrets,networkpolicies"
    return job.kubectl("get", kinds, "-l", f"elasticjob.dev/job={job.name}", "-oname").stdout.split()


def test_suspend_edit_and_resume(new_job):
    job = new_job().apply()
    before = job.trains(2)
    job.apply(suspend=True)
    job.reaches("Suspended")
    wait_for(lambda: not job.pods() and not job.pods("coordinator"))
    assert job.status["phase"] == "Suspended"
    assert "startTime" not in job.status

    job.manifest["spec"]["template"]["spec"]["containers"][0]["args"] = ["--edited"]
    job.apply()
    job.apply(suspend=False)
    assert not set(job.trains(2)) & set(before)
    assert job.lines("start")[-1]["argv"] == ["--edited"]
    assert job.resumed_without_loss()
    assert job.reaches("Running") and job.rendezvous["round"] == 2
    job.assert_free()


def test_a_deadline_and_then_the_ttl(new_job):
    job = new_job(replicas=1).apply()
    (pod,) = job.trains(1)
    job.patch(activeDeadlineSeconds=1)
    job.reaches("Failed", reason="DeadlineExceeded")
    wait_for(lambda: job.pods()[pod]["status"]["phase"] == "Failed")
    assert '"event": "step"' in job.logs(pod)
    job.patch(ttlSecondsAfterFinished=3600)
    job.kubectl("wait", f"ejob/{job.name}", "--for=condition=Failed")
    job.patch(ttlSecondsAfterFinished=2)
    wait_for(lambda: job.get() is None and not owned(job))


def test_deletion_is_clean_from_every_state(new_job):
    training = new_job("training", replicas=1).apply()
    waiting = new_job("waiting", container=by_worker({1: f"trap exit TERM; {WAIT_FOR_GO}"})).apply()
    pending = new_job("pending", pod={"nodeSelector": {"no": "such-node"}}).apply()
    suspended = new_job("suspended", suspend=True).apply()
    failed = new_job("failed", replicas=1, container={"command": ["true"]}).apply()
    training.trains(1)
    waiting.reaches("Running", "False", reason="BelowMinimum")
    pending.reaches("Degraded")
    suspended.reaches("Suspended")
    failed.reaches("Failed")
    assert len(owned(training)) == 7
    training.kubectl("delete", "ejob/training", "--cascade=foreground")
    training.kubectl("delete", "ejob", "waiting", "pending", "suspended", "failed")
    for job in (training, waiting, pending, suspended, failed):
        wait_for(lambda job=job: not owned(job))


def test_nothing_is_written_while_nothing_changes(new_job, cluster):
    job = new_job(failurePolicy={"hangTimeoutSeconds": 60})
    before = cluster.writes()
    job.apply().trains(2)
    job.reaches("Running", reason="Training")
    wait_for(lambda: not any("deletionTimestamp" in pod["metadata"] for pod in cluster.pods("default")))
    job.trains(2, steps=40)
    at_rest = cluster.writes()
    job.trains(2, steps=220)  # longer than the slowest of the agents' periodic checks
    assert before < at_rest == cluster.writes()


def test_a_job_made_again_meets_nothing_old(new_job):
    old = new_job("again").apply()
    old_members = old.trains(2)
    lingerer = old_members[0]
    old.kubectl("patch", "pod", lingerer, "-p", '{"metadata":{"finalizers":["example.com/linger"]}}')
    try:
        old.kubectl("delete", "ejob/again")
        new = new_job("again").apply()
        assert lingerer not in new.trains(2)
        assert [line["step"] for line in new.lines("start")] == [0, 0]
        assert new.causes(1) == ["Started"]
        assert new.rendezvous["round"] == 1
        new.assert_free()
    finally:
        old.kubectl("patch", "pod", lingerer, "--type=merge", "-p", '{"metadata":{"finalizers":null}}')
