"""On the cluster, a script on defaults ends as it does under plain torchrun. tests/loopback has the many cases."""

import pytest

from tests.support.cluster import ROOT, run
from tests.support.gate import grow_kill_and_shrink
from tests.support.plain_torchrun import assert_same_training, under_plain_torchrun
from tests.support.same_training import RUNS, check_lightning, check_trl


def test_a_trainer_on_defaults(new_job, tmp_path):
    command = ["/job/with_trainer.py", "weighted", "long"]
    job = new_job(container={"command": ["torchrun", *command]}, minReplicas=1, checkpointDir="/job/saves")
    grow_kill_and_shrink(job, 3, 1)
    assert {entry.get("stepsRedone", 0) for entry in job.status["history"]} == {0}
    assert_same_training(job, under_plain_torchrun(tmp_path, 2, *command))


@pytest.fixture(scope="module")
def packages(cluster):
    """On the claim: TRL, and the packages of the tests that the image lacks."""
    folder = cluster.checkpoints / "trl/site-packages"
    if not folder.exists():
        run(ROOT / "tests/cluster/trl")
        ours, image = ((ROOT / f"requirements/{name}.txt").read_text().splitlines() for name in ("dev", "worker"))
        lacking = [line for line in ours if line not in image]
        run(ROOT / ".venv/bin/pip", "install", "-qq", "--no-deps", "--target", folder, *lacking)
        run("cp", "-r", f"{cluster.state}/envs/trl/site-packages/.", folder)
    return folder


@pytest.mark.thorough
@pytest.mark.parametrize("command", RUNS)
def test_trl(new_job, tmp_path, packages, command):
    mount = {"name": "job", "mountPath": str(packages), "subPath": "trl/site-packages"}
    check_trl(new_job, tmp_path, command, packages, volumeMounts=[mount])


@pytest.mark.thorough
def test_lightning(new_job, tmp_path):
    check_lightning(new_job, tmp_path)
