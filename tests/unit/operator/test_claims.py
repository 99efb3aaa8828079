"""GPUs that come through a resource claim, whose number the manifest does not show."""

import os

import pytest

from elasticjob.agent.claims import with_claimed_gpus
from elasticjob.protocol.settings import WorkerSettings
from elasticjob_operator.policy.decide import decide
from elasticjob_operator.policy.values import ClusterState
from elasticjob_operator.resources.worker import worker_pod
from tests.support.objects import NOW, make_job

CLAIM = {"resources": {"claims": [{"name": "gpus"}]}}


def settings_of(job):
    variables = worker_pod(job, 0, [])["spec"]["containers"][0]["env"]
    return WorkerSettings.read({entry["name"]: entry.get("value", "") for entry in variables})


@pytest.mark.parametrize(
    ("spec", "argv", "nproc"),
    [
        ({"container": CLAIM}, [], "4"),
        ({"container": CLAIM}, ["torchrun", "--nproc_per_node=1"], ""),
        ({"container": CLAIM, "nprocPerNode": 2}, [], "2"),
        ({"container": {**CLAIM, "env": [{"name": "PET_NPROC_PER_NODE", "value": "2"}]}}, [], ""),
        ({"container": {"resources": {**CLAIM["resources"], "limits": {"nvidia.com/gpu": 2}}}}, [], ""),
        ({}, [], ""),
    ],
)
def test_a_pod_counts_its_gpus_only_if_nothing_else_gives_a_number(spec, argv, nproc, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert with_claimed_gpus(settings_of(make_job(**spec)), argv, lambda: 4).nproc == nproc
    assert os.environ.get("OMP_NUM_THREADS") == ("1" if nproc == "4" else None)


@pytest.mark.parametrize(
    ("container", "is_warning"),
    [({}, False), ({"command": None}, True), ({"command": None, "args": ["--nproc-per-node=gpu", "a.py"]}, None)],
)
def test_a_count_that_cannot_be_known_is_named_with_its_fix(container, is_warning):
    events = decide(make_job(container={**CLAIM, **container}), ClusterState({}), NOW).events
    found = [event for event in events if "claim gpus" in event.message and "Set nprocPerNode" in event.message]
    assert [event.warning for event in found] == ([] if is_warning is None else [is_warning])
