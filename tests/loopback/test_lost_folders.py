"""A checkpoint folder that fails never gives a success without the work, nor a silent start from step 0."""

import shutil

import pytest

from tests.support.commands import tracked
from tests.support.holds import Hold, has_ended, suspend
from tests.support.reference import assert_no_step_was_lost
from tests.support.waiting import wait_for


def block_folder(job):
    """With a file in its place. That stops every process from writing there, even as root, and needs no mount."""
    shutil.rmtree(job.folder / "saves", ignore_errors=True)
    (job.folder / "saves").touch()


def remove_folder(job):
    shutil.rmtree(job.folder / "saves")


def damage_every_checkpoint(job):
    for state in job.folder.glob("saves/step-*/state.pt"):
        state.write_bytes(state.read_bytes()[:1000])


@pytest.mark.parametrize("flags", [[], ["--saves-before-break"]], ids=["unsaved", "own-save"])
def test_a_loop_that_is_left_early_and_cannot_be_saved_fails_the_job(new_job, flags):
    settings = tracked("--break-at=6", *flags, script="epochs.py")
    job = new_job(**{**settings, "replicas": 1, "failurePolicy": {"maxRestarts": 0}})
    last_step = Hold(job, 0, "step", "step == 6")
    job.apply()
    last_step.wait()
    block_folder(job)
    last_step.release()
    assert wait_for(lambda: has_ended(job)) == "Failed"
    assert str(job.folder / "saves") in job.status["lastFailure"]["message"]


def test_a_pod_joins_a_job_whose_folder_has_turned_read_only(new_job):
    job = new_job(**{**tracked("--save-every=5"), "replicas": 1, "failurePolicy": {"maxRestarts": 0}})
    for rank in (0, 1):
        job.order(rank, "import mishaps; mishaps.heed_read_only_flag()", "start", always=True)
    job.apply()
    wait_for(lambda: job.status.get("lastCheckpoint"))
    (job.folder / "read-only").touch()
    job.reaches("Degraded", reason="CheckpointFailed")
    job.scale(2)
    job.trains(2, steps=10)
    assert "Read-only file system" in job.reaches("Degraded", reason="CheckpointFailed")["message"]
    (job.folder / "read-only").unlink()
    job.assert_free()
    assert_no_step_was_lost(job)


def test_a_save_that_fails_at_a_suspension_is_shown(new_job):
    job = new_job(**tracked()).apply()
    job.trains(2)
    block_folder(job)
    suspend(job)
    assert str(job.folder / "saves") in job.event("CheckpointFailed")["message"]


@pytest.mark.parametrize("lose", [remove_folder, damage_every_checkpoint], ids=["vanished", "damaged"])
def test_a_job_whose_checkpoints_are_lost_does_not_start_over(new_job, lose):
    job = new_job(replicas=1, **tracked("--save-every=2")).apply()
    job.trains(1, steps=5)
    suspend(job)
    steps = job.lines("step")
    assert job.status["lastCheckpoint"]["step"] == steps[-1]["step"]
    lose(job)
    job.patch(suspend=False)
    wait_for(lambda: has_ended(job) or job.lines("step") != steps)
    assert job.lines("step")[len(steps) :] == []
    assert job.reaches("Failed")["reason"] == "CheckpointLost"
