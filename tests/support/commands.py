"""Settings for the tests' jobs."""

import subprocess

from tests.support.cluster import ROOT, run
from tests.support.job import SCRIPT

ONE_POD_PER_NODE = {"ports": [{"containerPort": 7999, "hostPort": 7999}]}
WAIT_FOR_GO = "until [ -e /job/go ]; do sleep 0.1; done"
_APART = {"labelSelector": {"matchLabels": {"elasticjob.dev/role": "worker"}}, "topologyKey": "kubernetes.io/hostname"}
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
# One worker on each node if possible, which leaves room for a replacement when a node dies.
SPREAD = {"affinity": {"podAntiAffinity": {_PREFERRED: [{"weight": 100, "podAffinityTerm": _APART}]}}}


def coordinator_on(node):
    there = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    return {"coordinator": {"affinity": {"nodeAffinity": {_PREFERRED: [{"weight": 50, "preference": there}]}}}}


def by_worker(cases):
    """Runs a piece of shell in the workers with those numbers, and then torchrun with any $flags that it has set."""
    arms = " ".join(f"*-{number}) {shell};;" for number, shell in cases.items())
    return {"command": ["sh", "-c", f"case $POD in {arms} esac; exec ${{TORCHRUN:-torchrun}} $flags {SCRIPT}"]}


def other_torch_prefix(cluster, version):
    """Fetches that release, the first time."""
    subprocess.run([ROOT / "tests/cluster/other-torch", version], check=True)
    return cluster.state / f"envs/torch-{version}"


def other_torch(cluster, version):
    """Settings for a job whose workers run another release, from a folder of the host."""
    prefix = other_torch_prefix(cluster, version)
    return {
        "container": {
            "command": [f"{prefix}/bin/torchrun", SCRIPT],
            "volumeMounts": [{"name": "torch", "mountPath": str(prefix), "readOnly": True}],
        },
        "pod": {"volumes": [{"name": "torch", "hostPath": {"path": str(prefix)}}]},
    }


def library(strategy, *arguments, **resize):
    """Settings for a job that runs tests/scripts/learn.py."""
    return {
        "container": {"command": ["torchrun", "/job/learn.py", *map(str, arguments)]},
        "checkpointDir": "/job/saves",
        "resize": {"strategy": strategy, **resize},
    }


def tracked(*arguments, script="tracked.py"):
    """Settings for a job that runs a script in tests/scripts, and whose faults cost no back-off."""
    return {
        "container": {"command": ["torchrun", f"/job/{script}", *arguments]},
        "checkpointDir": "/job/saves",
        "minReplicas": 1,
        "rendezvous": {"heartbeatTimeoutSeconds": 2},
        "failurePolicy": {"maxRestarts": 100, "resetAfterSeconds": 1},
    }


def as_a_new_process():
    """The library numbers a process's trainings, and a test that resumes one in its own process must start afresh."""
    from elasticjob.training import script
    from elasticjob.training.adapters import framework

    for memory in (script._trainings, script._current, script._errors, framework._starting_ranks):
        memory.clear()


def older_frameworks(cluster):
    """The folder with the oldest tested transformers and Lightning."""
    run(ROOT / "tests/cluster/older-frameworks")
    return cluster.state / "envs/older-frameworks"
