"""Pods and the coordinator freeze or go, and the job rides it out for free."""

from tests.support.waiting import wait_for


def test_a_frozen_member(new_job, cluster):
    job = new_job(minReplicas=1).apply()
    frozen, survivor = job.trains(2)
    job.order(0, "import signal; signal.signal(signal.SIGTERM, lambda *_: log('saved-stale-state')); log('armed')")
    wait_for(lambda: job.lines("armed"))
    old_group, pod = job.lines("step")[-1]["group"], job.pods()[frozen]
    cluster.signal(pod, "STOP")
    assert job.trains(1) == [survivor]
    reached = max(line["step"] for line in job.lines("step", group=old_group))
    cluster.signal(pod, "CONT")
    assert job.trains(2) == [survivor, frozen]
    assert max(line["step"] for line in job.lines("step", group=old_group)) == reached
    assert not job.lines("saved-stale-state")
    job.assert_free(survivor, frozen)


def test_the_stock_handler_outlives_a_frozen_member_and_its_store(new_job, cluster):
    job = new_job(minReplicas=1, rendezvous={"backend": "C10d"}).apply()
    members = job.trains(2)
    pod = job.pods()[members[1]]
    cluster.signal(pod, "STOP")
    assert job.trains(1) == members[:1]
    cluster.signal(pod, "CONT")
    # It returns if gloo notices that its peer has gone. Otherwise it is replaced.
    survivor, _ = members = job.trains(2)
    assert survivor == job.lines("step", world=1)[0]["pod"]
    job.assert_free(survivor)

    job.delete_coordinator()
    wait_for(lambda: job.lines("step")[-1]["pod"] not in members)
    assert not set(job.trains(2)) & set(members)
    assert job.resumed_without_loss()
    job.assert_free()


def test_a_stock_member_that_stays_frozen_is_replaced(new_job):
    job = new_job(rendezvous={"backend": "C10d", "heartbeatTimeoutSeconds": 2}).apply()
    survivor, frozen = job.trains(2)
    job.signal(frozen, "STOP")
    assert f"{frozen} stopped answering" in job.event("Disrupted")["message"]
    assert job.trains(2) == [survivor, f"{job.name}-worker-2"]
    job.assert_free(survivor)


def test_the_operator_is_away(new_job, cluster):
    job = new_job(replicas=3, minReplicas=1).apply()
    first, second, third = job.trains(3)
    cluster.scale_operator(0)
    try:
        job.delete_pod(third)
        assert job.trains(2) == [first, second]
        job.order(1, "raise ValueError('while nobody looked')")
        wait_for(lambda: job.groups() == [3, 2, 2])
    finally:
        cluster.scale_operator(2)
    job.trains(3)
    job.scale(4)
    cluster.scale_operator(2)  # which forgets everything, somewhere in the middle of that resize
    job.trains(4)
    assert job.causes(5)[:3] == ["Started", "PodLost", "Fault"]
    assert sorted(job.pods()) == [f"{job.name}-worker-{number}" for number in (0, 1, 3, 4)]
    assert job.status["restarts"] == 1
    assert job.status["lastFailure"]["pod"] == second


def test_a_second_loss_while_a_round_forms(new_job, cluster):
    job = new_job(replicas=3, minReplicas=1, rejoin={"policy": "Never"}).apply()
    first, second, survivor = job.trains(3)
    job.order(1, "log('connecting'); time.sleep(600)", "start")  # of the next round: the third pod
    job.delete_pod(first)
    wait_for(lambda: job.lines("connecting"))
    cluster.signal(job.pods()[second], "STOP")  # the rank 0 of a group that has yet to form
    assert job.trains(1) == [survivor]
    job.assert_free(survivor)


def test_a_long_grace_period_is_the_scripts(new_job):
    job = new_job(replicas=1, pod={"terminationGracePeriodSeconds": 120}).apply()
    (pod,) = job.trains(1)
    save = "def save(*_):\n    time.sleep(35); log('saved'); os._exit(0)\n"
    job.order(0, f"import signal\n{save}signal.signal(signal.SIGTERM, save); log('armed')")
    wait_for(lambda: job.lines("armed"))
    job.delete_pod(pod)
    wait_for(lambda: job.lines("start", pod=f"{job.name}-worker-1"))
    (saved,) = job.lines("saved")
    assert saved["time"] < job.lines("start")[-1]["time"]
    job.assert_free()


def test_a_node_that_stays_dead_holds_up_no_later_coordinator(new_job, cluster):
    job = new_job(minReplicas=1, rendezvous={"heartbeatTimeoutSeconds": 2}).apply()
    survivor, dead = job.trains(2)
    cluster.kill_node_of(job.pods()[dead])
    _, replacement = wait_for(lambda: job.lines("step", pod=f"{job.name}-worker-2")) and job.trains(2)
    job.delete_coordinator()
    job.event("CoordinatorReplaced")
    job.scale(1)
    assert job.trains(1) == [survivor]
    wait_for(lambda: replacement not in job.pods())
    job.delete_pod(dead, grace_seconds=1)  # so that the suspension need not wait out its grace period
    job.patch(suspend=True)
    wait_for(lambda: not job.coordinator())
    job.patch(suspend=False)
    job.trains(1)
    assert dead in job.pods()
    assert not job.warnings()


def test_a_coordinator_that_froze_under_the_last_leader_is_replaced(new_job, cluster):
    job = new_job(replicas=1, container={"command": ["torchrun", "--no-python", "sleep", "infinity"]}).apply()
    job.reaches("Running")
    cluster.scale_operator(0)
    cluster.signal(job.coordinator(), "STOP")
    cluster.scale_operator(2)
    assert "stopped answering" in job.event("CoordinatorReplaced")["message"]


def test_an_export_outlives_the_pods_that_have_finished(new_job):
    job = new_job(minReplicas=1).apply()
    _, finished = job.trains(2)
    job.order(0, "while not (FOLDER / 'go').exists(): time.sleep(0.1)", "end")
    job.finish()
    wait_for(lambda: job.has_finished(finished))
    job.delete_pod(finished)
    wait_for(lambda: finished not in job.pods())
    (job.folder / "go").touch()
    assert "round 1" in job.reaches("Succeeded")["message"]
    assert (len(job.lines("end", rank=0)), job.warnings()) == (1, [])
