"""Under Trainer and Lightning, whatever was due after a step and did not finish happens again."""

from pathlib import Path

import pytest

from tests.support import undisturbed
from tests.support.commands import older_frameworks, tracked
from tests.support.holds import Hold, suspend
from tests.support.undisturbed import assert_same, evaluated_steps, exported, finished_steps, finite, trainer_save

LAST = 12  # three epochs of four steps, with an evaluation and a save after every second step


def trainer_job(new_job, framework, *arguments, pods, **resize):
    settings = tracked(framework, *arguments, script="tails.py")
    resize["attach"] = {"globalBatch": finite.GLOBAL_BATCH}
    return new_job(**{**settings, "replicas": pods, "minReplicas": pods, "resize": resize})


@pytest.mark.parametrize("is_old", [False, pytest.param(True, marks=pytest.mark.thorough)], ids=["newest", "oldest"])
@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_no_evaluation_save_or_end_of_an_epoch_is_lost_with_rank_0(new_job, cluster, framework, is_old):
    job = trainer_job(new_job, framework, pods=2)
    if is_old:
        environment = job.manifest["spec"]["template"]["spec"]["containers"][0]["env"]
        environment.append({"name": "PYTHONPATH", "value": str(older_frameworks(cluster))})
    points = [("evaluation", finite.BEST_STEP), ("epoch_end", 8), ("evaluation", LAST), ("save", LAST)]
    holds = [Hold(job, 0, moment, f"step == {step}") for moment, step in points]
    job.apply()
    for hold in holds:
        if hold.is_reached():  # one that is skipped shows below, with all else that is missing
            hold.kill()
    job.reaches("Succeeded", seconds=180)

    models, due = undisturbed.models(LAST, schedule_every=1), set(range(2, LAST + 1, 2))
    missing = {
        "evaluations": due - evaluated_steps(job, models),
        "saves": due - {line["step"] for line in job.lines("saved", rank=0)},
        "ends of epochs": {4, 8, 12} - {line["step"] for line in job.lines("epoch_end", rank=0)},
    }
    assert not any(missing.values()), missing
    assert len(job.lines("held")) == len(holds)
    assert finished_steps(job) == list(models)
    assert_same(exported(job), models[LAST].state_dict())
    for step in due:
        assert_same(undisturbed.weights_in(trainer_save(job, framework, step)), models[step].state_dict())
    assert Path(job.lines("end", rank=0)[-1]["best"]) == trainer_save(job, framework, finite.BEST_STEP)


def test_a_trainer_that_is_suspended_in_a_long_evaluation_keeps_its_steps(new_job):
    job = trainer_job(new_job, "transformers", "--every=4", pods=1, drainSeconds=2)
    evaluation = Hold(job, 0, "evaluation", "step == 8")
    job.apply()
    evaluation.wait()
    suspend(job)
    job.patch(suspend=False)
    job.reaches("Succeeded", seconds=180)
    models = undisturbed.models(LAST, schedule_every=1)
    assert finished_steps(job) == list(models)
    assert evaluated_steps(job, models) == {4, 8, 12}
    assert_same(exported(job), models[LAST].state_dict())
