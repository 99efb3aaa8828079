"""On the cluster, a script on defaults ends as it does under plain torchrun. tests/loopback has the many cases."""

from tests.support.gate import grow_kill_and_shrink
from tests.support.plain_torchrun import assert_same_training, under_plain_torchrun


def test_a_trainer_on_defaults(new_job, tmp_path):
    command = ["/job/with_trainer.py", "weighted", "long"]
    job = new_job(container={"command": ["torchrun", *command]}, minReplicas=1, checkpointDir="/job/saves")
    grow_kill_and_shrink(job, 3, 1)
    assert {entry.get("stepsRedone", 0) for entry in job.status["history"]} == {0}
    assert_same_training(job, under_plain_torchrun(tmp_path, 2, *command))
