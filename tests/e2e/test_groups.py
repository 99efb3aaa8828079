"""Pods of several kinds in one world."""

import copy
import os
import re

import pytest
import torch

from tests.support.cluster import ROOT, run
from tests.support.commands import library
from tests.support.loopback import free_port
from tests.support.reference import finish_and_compare

GPU = "example.com/gpu"


def test_s4_pods_of_three_and_two_learn_what_one_process_does(new_job, cluster, tmp_path):
    job = new_job("uneven").from_example("uneven/job.yaml").apply()
    job.reaches("Succeeded", seconds=180)
    members = [(member["pod"], member["ranks"]) for member in job.rendezvous["members"]]
    assert members == [("uneven-large-0", "0-2"), ("uneven-worker-1", "3-4")]
    assert sorted(re.findall(r"rank (\d) of 5 starts", job.logs("uneven-worker-1"))) == ["3", "4"]
    alone = "RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}"
    arguments = f"--checkpoint={tmp_path}/model.pt", "--steps=60", "--step-seconds=0"
    run("env", *alone, "python", ROOT / "examples/digits/train.py", *arguments)
    five, one = (torch.load(folder / "model.pt") for folder in (cluster.checkpoints / f"uneven-{job.uid}", tmp_path))
    assert five["step"] == 60
    torch.testing.assert_close(five["model"], one["model"], rtol=0, atol=1e-4)


@pytest.mark.thorough
def test_a_groups_pod_is_needed_and_takes_rank_zero_back_in_place(new_job):
    job = new_job("roles", replicas=1, minReplicas=1, groups=[{"name": "lead"}], **library("InPlace")).apply()
    assert job.trains(2) == ["roles-lead-0", "roles-worker-1"]
    job.scale(2)
    job.trains(3)
    scale = job.cluster.get("/apis/elasticjob.dev/v1alpha1/namespaces/default/elasticjobs/roles/scale")["status"]
    assert scale["replicas"] == len(job.cluster.pods("default", scale["selector"])) == 2
    job.delete_pod("roles-lead-0")
    job.reaches("Running", "False", message="0 of the 1 pod of group lead can join")
    assert job.trains(3) == ["roles-lead-3", "roles-worker-1", "roles-worker-2"]
    roles = [(env["ROLE_NAME"], env["ROLE_RANK"], env["ROLE_WORLD_SIZE"]) for env in job.variables(3)]
    assert roles == [("lead", "0", "1"), ("worker", "0", "2"), ("worker", "1", "2")]
    job.assert_free("roles-worker-1")
    finish_and_compare(job)


@pytest.fixture
def gpus(cluster):
    """A resource with a GPU's kind of name, which the scheduler and the kubelet count like a real one."""
    url, field = f"/api/v1/nodes/{cluster.nodes()[0]}/status", "/status/capacity/" + GPU.replace("/", "~1")
    headers = {"Content-Type": "application/json-patch+json"}
    cluster.request("PATCH", url, json=[{"op": "add", "path": field, "value": "3"}], headers=headers).raise_for_status()
    yield
    cluster.request("PATCH", url, json=[{"op": "remove", "path": field}], headers=headers)


def test_each_pod_has_a_process_for_each_of_its_own_gpus(new_job, gpus):
    job = new_job("gpus", replicas=1, container={"resources": {"limits": {GPU: 1}}})
    template = copy.deepcopy(job.manifest["spec"]["template"])
    template["spec"]["containers"][0]["resources"]["limits"][GPU] = "2"
    job.apply(groups=[{"name": "large", "template": template}])
    assert job.trains(3) == ["gpus-large-0", "gpus-large-0", "gpus-worker-1"]


def test_s3_more_processes_than_gpus(new_job):
    job = new_job(groups=[{"name": "large", "nprocPerNode": 4}], container={"resources": {"limits": {GPU: 2}}}).apply()
    failed = job.reaches("Failed", reason="TooFewGpus")
    assert failed["message"].startswith("In group large: Each pod has 4 processes and 2 GPUs")
    assert not job.pods("large")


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
