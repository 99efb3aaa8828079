"""Each release of torch. `make matrix` runs them all; otherwise the oldest and the newest."""

import os
import re

import pytest

from tests.support.cluster import ROOT, run
from tests.support.commands import WAIT_FOR_GO, other_torch, other_torch_prefix
from tests.support.job import SCRIPT
from tests.support.waiting import wait_for

VERSIONS = os.environ.get("TORCHES", "2.1 2.16").split()
NEWER = [version for version in VERSIONS if int(version.split(".")[1]) >= 15]
LOOK_AT_THE_NEW_NCCL = """
import torch.distributed as dist
from elasticjob.upstream import pytorch
methods = ["get_error", "abort", "_get_sequence_number_for_group"]
pytorch.LIBRARY.require(methods, dist.distributed_c10d.ProcessGroupNCCL2)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dumps = [dump() for dump in pytorch._recorder()]
print(pytorch.can_abort_nccl(), pytorch.hides_nccl_errors(), pytorch.nccl_options().lazy_init, len(dumps))
dist.destroy_process_group()
"""
# As in a release that has moved something which our hook needs, and works all the same.
RENAME_A_PRIVATE_METHOD = """
from elasticjob.hooks.imports import after_import

def rename(module):
    inner = module.SubprocessHandler
    module.SubprocessHandler = lambda *args, **kwargs: inner(*args, **kwargs)

after_import("torch.distributed.elastic.multiprocessing.api", rename)
"""


@pytest.mark.parametrize("version", VERSIONS)
def test_grow_loss_and_shrink(new_job, cluster, version):
    job = new_job(minReplicas=2, **other_torch(cluster, version)).apply()
    first, second = job.trains(2)
    assert job.lines("start")[0]["torch"].startswith(f"{version}.")
    job.scale(3)
    *survivors, third = job.trains(3)
    assert survivors == [first, second]
    job.kill(first)
    wait_for(lambda: job.lines("step", pod=f"{job.name}-worker-3"))
    assert job.trains(3)[:2] == [second, third]
    job.scale(2)
    assert job.trains(2) == [second, third]
    assert job.resumed_without_loss()
    assert job.strategies(5) == ["Restart", *["WarmRestart"] * 4]
    job.succeeds()
    assert job.rendezvous["handler"] == "Managed"
    assert job.warnings() == ["Killed"]
    assert "no longer watched" not in job.all_logs()
    off = set(re.findall("elasticjob: (.*?) is off, because", job.all_logs()))
    assert off == ({"comparing the weights of DDP's ranks"} if version == "2.1" else set())


@pytest.mark.parametrize("version", NEWER)
def test_the_flight_recorder_names_sizes_that_differ(new_job, cluster, version):
    settings = other_torch(cluster, version)
    settings["container"]["command"][1:] = ["/job/mistakes.py", "sizes_differ"]
    settings["container"]["env"] = [{"name": "FOLDER", "value": "/job"}]
    message = new_job(**settings).apply().reaches("Failed", reason="RepeatedError")["message"]
    assert "Rank 1 passed size [96] to all_reduce at mistakes.py:" in message


@pytest.mark.parametrize("version", NEWER)
def test_the_new_nccl_has_the_names_that_we_use(cluster, version):
    """Without a GPU, no such backend can be made."""
    python = other_torch_prefix(cluster, version) / "bin/python"
    done = run("env", f"PYTHONPATH={ROOT}/runtime", "GLOO_SOCKET_IFNAME=lo", python, "-c", LOOK_AT_THE_NEW_NCCL)
    assert done.stdout.split() == ["True", "False", "True", "4"]


@pytest.mark.parametrize("version", [pytest.param(v, marks=[pytest.mark.thorough] * (v != "2.1")) for v in VERSIONS])
def test_closure(new_job, cluster, version):
    settings = other_torch(cluster, version)
    torchrun = settings["container"]["command"][0]
    first = f"exec {torchrun} --rdzv-conf=join_timeout=2 {SCRIPT}"
    settings["container"]["command"] = [
        "sh",
        "-c",
        f"case $POD in *-0) {first};; esac; {WAIT_FOR_GO}; exec {torchrun} {SCRIPT}",
    ]
    # The coordinator has the image's torch, whose store 2.1 cannot talk to. test_old_coordinator.py pairs 2.1 with 2.1.
    backend, action = ("Managed", "KeptOpen") if version == "2.1" else ("C10d", "Reopened")
    job = new_job(rendezvous={"backend": backend}, **settings).apply()
    last = wait_for(lambda: job.rendezvous.get("lastClosed"))
    assert (last["by"], last["reason"], last["action"]) == (f"{job.name}-worker-0", "JoinTimeout", action)
    (job.folder / "go").touch()
    job.trains(2)
    job.succeeds()
    assert job.status["restarts"] == 0


def test_a_torch_that_the_hook_does_not_fit_gets_the_stock_handler(new_job):
    job = new_job(
        launcher="Operator", container={"command": ["python", SCRIPT], "env": [{"name": "PYTHONPATH", "value": "/job"}]}
    )
    (job.folder / "sitecustomize.py").write_text(RENAME_A_PRIVATE_METHOD)
    job.apply().trains(2)
    assert "lacks SubprocessHandler._popen" in job.event("StockHandler")["message"]
    job.succeeds()
    assert job.rendezvous["handler"] == "C10d"
    assert len(job.events("StockHandler")) == 1
