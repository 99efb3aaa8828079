"""A result that is certainly wrong fails the job. One that only looks wrong does not."""

import re

import pytest
import torch

from tests.support.waiting import wait_for

SOUND = ("recovers", "local_sgd", "own_heads", "ensemble", "tensor_parallel")


def start(new_job, case, **spec):
    container = {"command": ["torchrun", "/job/results.py", case]}
    return new_job(case.replace("_", "-")[:25], container=container, checkpointDir="/job/saves").apply(**spec)


def reasons(job):
    return [each["reason"] for each in job.status.get("warnings", [])]


def test_nan_weights_fail_a_short_script_and_its_retry_until_they_are_tolerated(new_job):
    job = start(new_job, "nan_in_the_last_step")
    message = job.reaches("Failed", reason="NonFinite")["message"]
    assert message.startswith("The weights of all ranks have been NaN or infinite since step 24")
    kept = torch.load(re.search(r"The last good checkpoint is kept as (\S+last\.pt)", message)[1])
    assert (kept["step"], torch.load(job.folder / "saves/last.pt")["step"]) == (20, 24)
    assert all(weights.isfinite().all() for weights in kept["model"].values())
    assert (reasons(job), job.status["restarts"]) == (["NonFinite"], 0)
    wait_for(lambda: job.all_logs().count("leaving: The job has failed") == 2)
    assert "Traceback" not in job.all_logs()

    job.patch(attempt=1)  # it loads the bad weights, and has no step left
    wait_for(lambda: "since the start" in job.condition("Failed").get("message", ""))
    job.patch(attempt=2, failurePolicy={"tolerate": ["NonFinite"]})
    wait_for(lambda: job.condition("Succeeded"))
    assert reasons(job) == ["NonFinite"]


@pytest.mark.parametrize(
    ("case", "reason", "text"),
    [
        ("never_calls_ddp", "NoGradientExchange", "since step 1. The script never calls DDP"),
        ("averages_gradients_from_other_seeds", "DifferentStart", "broadcast rank 0's weights"),
        ("loads_on_one_rank", "DifferentStart", "kept-by-elasticjob/last-good-1/last.pt"),  # it would never end
    ],
)
def test_ranks_that_train_apart_fail_the_job(new_job, case, reason, text):
    job = start(new_job, case)
    assert text in job.reaches("Failed", reason=reason)["message"]
    assert reasons(job) == [reason]


def test_an_end_that_a_resize_brings_early_fails_the_job(new_job):
    job = start(new_job, "fewer_steps_with_more_ranks", replicas=1, minReplicas=1)
    wait_for(lambda: job.status.get("lastCheckpoint"))
    job.scale(2)
    message = job.reaches("Failed", reason="NothingTrained")["message"]
    assert message.startswith("The world size went from 1 to 2, and the script ended without a step")
    assert f"The last checkpoint is {job.folder}/saves/last.pt" in message


def test_a_pod_that_joins_at_the_very_end_raises_no_alarm(new_job):
    job = start(new_job, "exports_after_its_loop", replicas=1, minReplicas=1)
    wait_for(lambda: job.status.get("lastCheckpoint") and job.status.get("progress", {}).get("step") == 15)
    job.scale(2)
    assert "round 2" in job.reaches("Succeeded")["message"]
    assert (job.warnings(), reasons(job), job.status["progress"]["step"]) == ([], [], 15)


@pytest.mark.parametrize("case", SOUND)
def test_a_script_that_recovers_or_means_its_ranks_to_differ_succeeds(new_job, case):
    job = start(new_job, case)
    job.reaches("Succeeded")
    assert (job.warnings(), reasons(job), job.status["progress"]["step"] > 0) == ([], [], True)
    assert "no longer watched" not in job.all_logs()
