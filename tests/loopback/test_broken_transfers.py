"""A peer that is lost in the middle of a large message does not keep the survivors from going on in place."""

from tests.support.commands import library, tracked
from tests.support.holds import Hold

LONGER_THAN_ANY_WAIT = 3600  # so that a survivor which is stuck until the drain's end fails the test


def test_a_new_pod_is_killed_while_the_state_is_on_its_way(new_job):
    settings = tracked("--epochs=10000", "--step-seconds=0.05", "--ballast-megabytes=128", script="epochs.py")
    del settings["checkpointDir"]  # a save of that size only takes time
    job = new_job(replicas=1, resize={"drainSeconds": LONGER_THAN_ANY_WAIT}, **settings).apply()
    (survivor,) = job.trains(1)
    transfer = Hold(job, 1, "start", how="freeze_while_receiving(name, megabytes=2)")
    job.scale(2)
    transfer.kill()
    assert job.trains(2)[0] == survivor
    assert len(job.lines("start", pod=survivor)) == 1
    steps = [line["step"] for line in job.lines("step", pod=survivor)]
    assert steps == list(range(1, len(steps) + 1))


def test_a_pod_that_cannot_be_spared_freezes_and_thaws_in_a_large_all_reduce(new_job):
    settings = library("InPlace", "--width=50000", drainSeconds=LONGER_THAN_ANY_WAIT)
    del settings["checkpointDir"]
    job = new_job(replicas=3, rendezvous={"heartbeatTimeoutSeconds": 2}, **settings).apply()
    members = job.trains(3, steps=1)
    for _ in range(4):  # a freeze may fall between two of the all-reduce's messages
        frozen = Hold(job, 1, "step", how="freeze_while_receiving(name, megabytes=2)").wait()
        job.signal(frozen, "STOP")
        job.reaches("Running", "False")
        job.signal(frozen, "CONT")
        job.trains(3, steps=2)
        job.reaches("Running")
    assert sorted(line["pod"] for line in job.lines("start")) == sorted(members)
