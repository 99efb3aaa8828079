"""Other callers get a refusal, and the job trains on."""

import json
import shutil

from tests.support.cluster import ROOT


def test_strangers_and_garbage_change_nothing(new_job):
    job, other = new_job("target", minReplicas=1).apply(), new_job("neighbour", replicas=1)
    shutil.copy(ROOT / "tests/scripts/bad_caller.py", other.folder)
    (neighbour,) = other.apply().trains(1)
    members = job.trains(2)
    coordinator = job.coordinator()["metadata"]["uid"]
    job.kubectl("delete", "networkpolicy", "-l", "elasticjob.dev/job=target")  # where it is enforced, nothing arrives

    arguments = ["python", "/job/bad_caller.py", "target-rendezvous", members[0], f"target-{job.uid}"]
    answers = json.loads(other.kubectl("exec", neighbour, "--", *arguments).stdout)
    assert answers == {
        "as a worker, with its own job's token": "the token is not this job's",
        "as the operator": "the token is not this job's",
        "with another version": "this coordinator speaks version 1, not 99",
        "garbage": "a message must be one line of JSON",
        "a flood": "cut",
        "a stall": "no greeting in time",
    }
    assert job.trains(2) == members
    assert job.groups() == [2]
    assert job.coordinator()["metadata"]["uid"] == coordinator
    assert "lastClosed" not in job.rendezvous
    job.scale(1)
    job.trains(1)
