"""Tracked loops that lose a pod at an awkward point, and still end as an undisturbed run does."""

import pytest

import elasticjob
from tests.support import undisturbed
from tests.support.commands import tracked
from tests.support.holds import Hold, has_ended
from tests.support.undisturbed import assert_same, evaluated_steps, exported, finished_steps
from tests.support.waiting import wait_for

LAST = 12  # three epochs of four steps
ALL_STEPS = list(range(1, LAST + 1))


def waiting_job(new_job, *arguments, script="epochs.py", **settings):
    """It waits for a lost pod's replacement, or its few steps would be over before that has started."""
    return new_job(**{**tracked(*arguments, script=script), "minReplicas": 2, **settings})


def assert_ends_undisturbed(job):
    job.reaches("Succeeded")
    models = undisturbed.models(LAST)
    assert [line for line in job.lines("step") if line["epoch"] != (line["step"] - 1) // 4] == []
    assert finished_steps(job) == ALL_STEPS
    assert_same(exported(job), models[LAST].state_dict())
    assert evaluated_steps(job, models) == {4, 8, 12}
    saved = elasticjob.load(job.folder / "saves")
    assert (saved["step"], saved["extra"]["scheduler"]["last_epoch"]) == (LAST, 3)


def test_ranks_stay_in_one_epoch_when_only_one_survivor_finished_its_last_step(new_job):
    job = waiting_job(new_job, replicas=3, minReplicas=3)
    behind = Hold(job, 0, "step", "step == 4", "lose_result_of_next_all_reduce(name)")
    lost = Hold(job, 2, "update", "step == 4")
    job.apply()
    survivor = behind.wait()
    wait_for(lambda: job.lines("step", step=4, rank=1))
    lost.kill()
    behind.release()
    assert_ends_undisturbed(job)
    assert len(job.lines("start", pod=survivor)) == 1


@pytest.mark.parametrize(("flags", "way"), [([], "InPlace"), (["--reads-rank"], "HandOver")], ids=["kept", "handed"])
def test_a_validation_that_was_lost_with_rank_0_happens_again(new_job, flags, way):
    job = waiting_job(new_job, *flags)
    validation = Hold(job, 0, "evaluation", "step == 8")
    job.apply()
    validation.wait()
    wait_for(lambda: job.lines("epoch_end", step=8, rank=1), "rank 1 to step its scheduler")
    validation.kill()
    assert_ends_undisturbed(job)
    assert job.status["history"][1]["strategy"] == way


def test_a_step_whose_closure_lost_a_peer_is_not_applied(new_job):
    job = waiting_job(new_job, "--closure")
    closure = Hold(job, 1, "step", "step == 6")
    job.apply()
    closure.wait()
    survivor = wait_for(lambda: job.lines("begun", step=6, rank=0))[0]["pod"]
    closure.kill()
    assert_ends_undisturbed(job)
    assert len(job.lines("start", pod=survivor)) == 1


def test_each_of_two_trainings_keeps_its_own_state(new_job):
    job = waiting_job(new_job, "--folds=2")
    second = Hold(job, 0, "step", "fold == 1 and step == 6")
    job.apply()
    second.kill()
    job.reaches("Succeeded")
    for fold, folder in enumerate(["saves", "saves/training-2"]):
        expected = undisturbed.models(LAST, fold)[LAST].state_dict()
        assert finished_steps(job, fold=fold) == ALL_STEPS
        assert_same(elasticjob.load(job.folder / folder)["model"], expected)
        assert_same(exported(job, fold), expected)


def test_a_loop_that_was_left_early_is_saved_and_stays_ended(new_job):
    job = waiting_job(new_job, "--break-at=6")
    exports = [Hold(job, rank, "export") for rank in (0, 1)]
    job.apply()
    exports[1].wait()
    exports[0].kill()
    job.reaches("Succeeded")
    assert finished_steps(job) == ALL_STEPS[:6]
    assert elasticjob.load(job.folder / "saves")["step"] == 6
    assert_same(exported(job), undisturbed.models(6)[6].state_dict())


@pytest.mark.parametrize("flags", [[], ["--fused"]], ids=["plain", "fused"])
def test_a_kill_between_two_optimizers_costs_at_most_that_step(new_job, flags):
    job = waiting_job(new_job, *flags, script="gan.py")
    between = Hold(job, 1, "between_updates", "step == 7")
    job.apply()
    between.wait()
    wait_for(lambda: job.lines("half_step", step=7, rank=0))
    between.kill()
    job.reaches("Succeeded")
    assert finished_steps(job) == ALL_STEPS
    assert_same(exported(job), undisturbed.gan_weights(LAST))
    assert sum(entry["stepsRedone"] for entry in job.status["history"][1:]) in (0, 1)  # the half step may count


def test_a_variable_that_a_finished_loop_no_longer_sets_is_explained(new_job):
    job = waiting_job(new_job, script="after_loop.py", failurePolicy={"maxRestarts": 1})
    exports = [Hold(job, rank, "export") for rank in (0, 1)]
    job.apply()
    exports[1].wait()
    exports[0].kill()
    assert wait_for(lambda: has_ended(job)) == "Failed"
    failure = job.status["lastFailure"]
    assert failure["reason"] == "LoopVariableUnset"
    assert "extra" in failure["message"] + job.condition("Failed")["message"]


def test_a_script_that_exits_from_inside_its_loop_has_its_last_step_saved(new_job):
    job = waiting_job(new_job, "--reads-rank", replicas=1, minReplicas=1)
    job.order(0, "if step == 7: raise SystemExit(0)", always=True)
    job.apply().reaches("Succeeded")
    saved = elasticjob.load(job.folder / "saves")
    assert saved["step"] == job.status["lastCheckpoint"]["step"] == 6
    assert_same(saved["model"], undisturbed.models(6)[6].state_dict())


def test_a_script_that_leaves_its_loop_in_order_to_fail_does_not_succeed_at_its_next_start(new_job):
    job = waiting_job(new_job, script="gives_up.py", replicas=1, minReplicas=1, failurePolicy={"maxRestarts": 1})
    job.apply().reaches("Failed")


def test_a_job_that_loses_its_only_pod_before_any_save_says_that_it_starts_over(new_job):
    job = waiting_job(new_job, "--epochs=10000", "--step-seconds=0.05", replicas=1, minReplicas=1).apply()
    (pod,) = job.trains(1)
    wait_for(lambda: job.status.get("progress", {}).get("step"))
    job.kill(pod)
    assert "no pod and no checkpoint holds its state" in job.event("StartedOver")["message"]
