"""What only a real container has: limits, mounts and a first process."""

import copy

import pytest

from tests.support.commands import (
    library,
)
from tests.support.job import merged
from tests.support.reference import finish_and_compare
from tests.support.waiting import wait_for


def failure(job):
    return wait_for(lambda: job.status.get("lastFailure"))


GPU = "example.com/gpu"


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


def test_more_processes_than_gpus(new_job):
    job = new_job(groups=[{"name": "large", "nprocPerNode": 4}], container={"resources": {"limits": {GPU: 2}}}).apply()
    failed = job.reaches("Failed", reason="TooFewGpus")
    assert failed["message"].startswith("In group large: Each pod has 4 processes and 2 GPUs")
    assert not job.pods("large")


@pytest.mark.parametrize(
    ("volume", "read_only", "why"),
    [({"emptyDir": {}}, False, "is not shared"), ({"emptyDir": {}}, True, "cannot be written: Read-only file system")],
    ids=["unshared", "read-only"],
)
def test_a_folder_that_cannot_work_is_named(new_job, volume, read_only, why):
    mount = {"name": "saves", "mountPath": "/saves", "readOnly": read_only}
    policy = {"maxRestarts": 0, "tolerate": ["CheckpointDirTemporary"]}
    changes = {"checkpointDir": "/saves/a", "container": {"volumeMounts": [mount]}, "failurePolicy": policy}
    job = new_job(pod={"volumes": [{"name": "saves", **volume}]}, **merged(library("InPlace"), changes)).apply()
    failed = job.reaches("Failed")
    assert why in failed["message"]
    assert job.status["lastFailure"]["reason"] == "CheckpointDirUnusable"
    assert not job.lines("step")


def test_a_full_disk_costs_no_checkpoint_and_no_step(new_job):
    small = {"name": "saves", "emptyDir": {"medium": "Memory", "sizeLimit": "4Mi"}}
    changes = {"checkpointDir": "/saves", "container": {"volumeMounts": [{"name": "saves", "mountPath": "/saves"}]}}
    settings = merged(
        library("Restart", "--save-every=5"), changes | {"failurePolicy": {"tolerate": ["CheckpointDirTemporary"]}}
    )
    job = new_job(replicas=1, pod={"volumes": [small]}, **settings).apply()
    wait_for(lambda: job.status.get("lastCheckpoint"))
    job.order(0, "os.system('cat /dev/zero > /saves/filler')")
    assert "No space left on device" in job.reaches("Degraded", reason="CheckpointFailed")["message"]
    job.order(
        0, "log('kept', step=elasticjob.load('/saves')['step'], names=os.listdir('/saves')); os.remove('/saves/filler')"
    )
    (kept,) = wait_for(lambda: job.lines("kept"))
    assert kept["step"] >= 5
    job.reaches("Degraded", "False")
    wait_for(lambda: job.status["lastCheckpoint"]["step"] > kept["step"])
    job.assert_free()


def test_the_operator_launches_an_entrypoint_in_place(new_job):
    settings = library("InPlace") | {"container": {"command": None, "args": ["python", "/job/learn.py"]}}
    job = new_job(launcher="Operator", minReplicas=1, **settings).apply()
    job.trains(2)
    job.scale(1)
    job.trains(1)
    assert not [event for event in job.events() if event["type"] == "Warning"]
    finish_and_compare(job)


def test_a_tight_container_with_a_read_only_root_trains_cold_and_says_why(new_job):
    container = {
        "resources": {"limits": {"memory": "700Mi"}},
        "securityContext": {"readOnlyRootFilesystem": True},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}, {"name": "saves", "mountPath": "/saves"}],
    }
    volumes = [{"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": "8Mi"}} for name in ("shm", "saves")]
    job = new_job(replicas=1, failurePolicy={"maxRestarts": 2}, container=container, pod={"volumes": volumes}).apply()
    assert "limit of 700 MiB leaves no room for a fork server" in job.event("ColdStart")["message"]
    job.order(0, "torch.ones(1 << 23).share_memory_()")
    assert failure(job)["reason"] == "SharedMemoryFull"
    job.order(0, "torch.save(torch.ones(1 << 22), '/saves/last.pt')")
    assert "The write to /saves/last.pt failed. Its volume has 0 MiB free, of 8 MiB" in job.event("DiskFull")["message"]
    job.order(0, "torch.ones(1 << 30)")
    message = job.reaches("Failed", reason="RestartsExhausted")["message"]
    assert f"The memory limit of {job.name}-worker-0 is 700Mi. Increase the container's memory limit" in message
    assert (failure(job)["reason"], job.status["restarts"]) == ("OutOfMemory", 2)
    assert [entry["strategy"] for entry in job.status["history"]] == ["Restart"] * 3


def test_a_first_process_that_trains_with_no_launcher_is_stopped(new_job):
    code = "import torch; torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1).step()"
    job = new_job(replicas=1, container={"command": ["python", "-c", code]}).apply()
    assert "Set launcher: Operator" in job.reaches("Failed", reason="LoneWorld")["message"]
