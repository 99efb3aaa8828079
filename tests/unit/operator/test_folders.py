"""What the manifests show about a checkpointDir: whether it lasts, and whether another job uses it."""

from datetime import timedelta

import pytest

from elasticjob_operator.policy.decide import decide
from elasticjob_operator.policy.folder_use import other_user
from elasticjob_operator.policy.values import ClusterState
from tests.support.objects import NOW, make_job

CLAIM = {"persistentVolumeClaim": {"claimName": "a"}}
NFS = {"nfs": {"server": "files", "path": "/export"}}


def first_pass(job, **state):
    return decide(job, ClusterState({}, **state), NOW)


def with_mounts(folder, **spec):
    mounts = [{"name": "tmp", "mountPath": "/data/tmp"}, {"name": "claim", "mountPath": "/data/"}]
    mounts.append({"name": "claim", "mountPath": "/ro", "readOnly": True})
    volumes = [{"name": "tmp", "emptyDir": {}}, {"name": "claim", **CLAIM}]
    return make_job(checkpointDir=folder, container={"volumeMounts": mounts}, pod={"volumes": volumes}, **spec)


@pytest.mark.parametrize(
    ("folder", "where"), [("/data/tmp/a", "volume tmp"), ("/database", "no volume"), ("/data/../a", "no volume")]
)
def test_a_folder_that_ends_with_its_pod_fails_the_job_before_it_has_one(folder, where):
    plan = first_pass(with_mounts(folder))
    assert plan.status.condition("Failed").reason == "CheckpointDirTemporary"
    assert f"is on {where}" in plan.status.brief
    assert not plan.create_workers
    assert first_pass(with_mounts(folder, failurePolicy={"tolerate": ["CheckpointDirTemporary"]})).create_workers


@pytest.mark.parametrize(
    ("job", "said"),
    [
        (with_mounts("/data/a"), set()),
        (with_mounts("/data"), set()),
        (with_mounts(None), set()),
        (with_mounts("/ro/a"), {"CheckpointDirUnusable"}),
        (make_job(), {"NoCheckpointDir"}),
    ],
)
def test_any_other_job_runs_and_is_told_if_nothing_is_kept(job, said):
    plan = first_pass(job)
    assert plan.create_workers
    assert {event.reason for event in plan.events if "Checkpoint" in event.reason} == said


def job_in(folder, name, volume=CLAIM, namespace="default", age=0, **mount):
    mounts = [{"name": "saves", "mountPath": "/data", **mount}]
    job = make_job(
        checkpointDir=folder, container={"volumeMounts": mounts}, pod={"volumes": [{"name": "saves", **volume}]}
    )
    own = {"name": name, "uid": name, "namespace": namespace, "creation_timestamp": NOW - timedelta(seconds=age)}
    return job.model_copy(update={"metadata": job.metadata.model_copy(update=own)})


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ({}, {"folder": "/data/run/"}, True),
        ({}, {"folder": "/out", "mountPath": "/out", "subPath": "run"}, True),
        ({}, {"folder": "/data/run2"}, False),
        ({}, {"folder": "/data/run", "subPath": "other"}, False),
        ({}, {"folder": "/data/run", "namespace": "other"}, False),
        ({"volume": NFS}, {"folder": "/data/run", "volume": NFS, "namespace": "other"}, True),
        ({"volume": NFS}, {"folder": "/data", "volume": {"nfs": {"server": "files", "path": "/export/run"}}}, True),
        (
            {"volume": {"hostPath": {"path": "/a"}}},
            {"folder": "/data/run", "volume": {"hostPath": {"path": "/a"}}},
            False,
        ),
    ],
)
def test_of_two_new_jobs_on_one_folder_the_older_one_has_it(first, second, is_same):
    jobs = [job_in("/data/run", "older", age=1, **first), job_in(name="newer", **second)]
    assert [other_user(job, jobs) for job in jobs] == ["", "default/older" * is_same]


def test_a_job_keeps_its_folder_while_it_is_suspended_and_until_it_ends():
    owner, other = job_in("/data/run", "owner"), job_in("/data/run", "other", age=1)
    owner.status = first_pass(owner).status
    owner.spec.suspend = True
    assert other_user(other, [owner]) == "default/owner"
    assert not other_user(owner, [other])
    refused = first_pass(other, folder_user="default/owner")
    assert refused.status.condition("Failed").reason == "FolderInUse"
    assert "default/owner" in refused.status.brief
    assert not refused.create_workers
    owner.status.conditions = refused.status.conditions
    assert not other_user(other, [owner])
