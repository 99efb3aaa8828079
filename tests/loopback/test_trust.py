"""Other callers get a refusal, and other readers get no secret."""

import json
import socket
import sys

import pytest

from elasticjob_operator.resources.common import Config
from tests.support.cluster import run
from tests.support.objects import make_job


def test_strangers_and_garbage_change_nothing(new_job):
    job = new_job("target", minReplicas=1).apply()
    members = job.trains(2)
    coordinator = job.coordinator()["metadata"]["uid"]

    arguments = [job.coordinator()["status"]["podIP"], members[0]]
    caller = [
        f"ELASTICJOB_TOKEN={Config('key').token(make_job(), 'worker')}",
        sys.executable,
        job.folder / "bad_caller.py",
    ]
    answers = json.loads(run("env", *caller, *arguments).stdout)
    assert answers == {
        "as a worker, with its own job's token": "the token is not this job's",
        "as the operator": "the token is not this job's",
        "with another version": "this coordinator uses protocol version 1, not 99",
        "garbage": "a message must be one line of JSON",
        "a flood": "cut",
        "a stall": "the caller did not identify itself in time",
    }
    with pytest.raises(ConnectionRefusedError):  # the managed handler has no use for the store
        socket.create_connection((arguments[0], 29400))
    assert job.trains(2) == members
    assert job.groups() == [2]
    assert job.coordinator()["metadata"]["uid"] == coordinator
    assert "lastClosed" not in job.rendezvous
    job.scale(1)
    job.trains(1)


def test_a_stock_job_keeps_its_token_from_the_script_and_a_secret_from_its_status(new_job, cluster):
    metadata = {"name": "hub", "namespace": "default"}
    cluster.apply({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"a": "hf_Zq81mXw04kLp"}})
    token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "a"}}}
    script = "import os; raise ValueError([item for item in os.environ.items() if 'TOKEN' in item[0]])"
    container = {"command": ["torchrun", "--max-restarts=0", "--no-python", "python", "-c", script], "env": [token]}
    settings = {"rendezvous": {"backend": "C10d"}, "failurePolicy": {"maxRestarts": 0}}
    job = new_job("stock-secret", replicas=1, container=container, **settings).apply()
    assert "ValueError: [('HF_TOKEN', '<secret HF_TOKEN>')]" in job.reaches("Failed")["message"]
    assert "hf_Zq" not in f"{job.get()} {job.events()} {job.all_logs()}"
