"""Pods of several kinds in one world."""

import os
import re
import sys

import torch

from tests.support.cluster import ROOT, run
from tests.support.commands import library
from tests.support.loopback import free_port
from tests.support.reference import finish_and_compare


def test_pods_of_three_and_two_learn_what_one_process_does(new_job, cluster, tmp_path):
    job = new_job("uneven").from_example("uneven/job.yaml").apply()
    job.reaches("Succeeded", seconds=180)
    members = [(member["pod"], member["ranks"]) for member in job.rendezvous["members"]]
    assert members == [("uneven-large-0", "0-2"), ("uneven-worker-1", "3-4")]
    assert sorted(re.findall(r"rank (\d) of 5 starts", job.logs("uneven-worker-1"))) == ["3", "4"]
    alone = "RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}"
    arguments = f"--checkpoint={tmp_path}/model.pt", "--steps=60", "--step-seconds=0"
    run("env", *alone, sys.executable, ROOT / "examples/digits/train.py", *arguments)
    five, one = (torch.load(folder / "model.pt") for folder in (cluster.checkpoints / f"uneven-{job.uid}", tmp_path))
    assert five["step"] == 60
    torch.testing.assert_close(five["model"], one["model"], rtol=0, atol=1e-4)


def test_a_groups_pod_is_needed_and_takes_rank_zero_back_in_place(new_job):
    job = new_job("roles", replicas=1, minReplicas=1, groups=[{"name": "lead"}], **library("InPlace")).apply()
    assert job.trains(2) == ["roles-lead-0", "roles-worker-1"]
    job.scale(2)
    job.trains(3)
    assert job.status["replicas"] == len(job.cluster.pods("default", job.status["selector"])) == 2
    job.delete_pod("roles-lead-0")
    job.reaches("Running", "False", message="0 of the 1 pod of group lead can join")
    assert job.trains(3) == ["roles-lead-3", "roles-worker-1", "roles-worker-2"]
    roles = [(env["ROLE_NAME"], env["ROLE_RANK"], env["ROLE_WORLD_SIZE"]) for env in job.variables(3)]
    assert roles == [("lead", "0", "1"), ("worker", "0", "2"), ("worker", "1", "2")]
    job.assert_free("roles-worker-1")
    finish_and_compare(job)


def test_the_rpc_example(new_job):
    """RPC_PROCESSES=16 runs it at its full size."""
    procs = int(os.environ.get("RPC_PROCESSES", 3))
    job = new_job("rpc").from_example("rpc/job.yaml", nprocPerNode=procs).apply()
    job.reaches("Succeeded", seconds=60 * procs)
    places = {name: int(rank) for name, rank in re.findall(r"([a-z]+-\d+) is rank (\d+)", job.all_logs())}
    assert places == {"trainer-0": 0} | {f"worker-{number}": number + 1 for number in range(2 * procs)}
    rewards = re.findall(rf"mean reward (\S+) in {2 * procs} environments", job.logs("rpc-trainer-0"))
    assert float(rewards[0]) < 0.7 < float(rewards[-1])
    assert (job.status["restarts"], job.rendezvous["round"]) == (0, 1)
