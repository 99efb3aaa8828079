"""Whole jobs on defaults, with no changed line. Each ends as its script does under plain torchrun."""

import pytest

from tests.support import tiny_model
from tests.support.cluster import ROOT, run
from tests.support.forked_ranks import run_ranks
from tests.support.gate import Gate, grow_kill_and_shrink
from tests.support.job import Script
from tests.support.plain_torchrun import assert_same_samples, assert_same_training, under_plain_torchrun

SPEC = {"replicas": 2, "minReplicas": 1, "checkpointDir": "/job/saves"}
TRL = [
    *("--model_name_or_path=/job/model", "--dataset_name=/job/data", "--output_dir=/job/saves", "--use_cpu"),
    *(
        "--bf16=false",
        "--dtype=float32",
        "--max_steps=24",
        "--logging_steps=3",
        "--save_steps=4",
        "--disable_tqdm=true",
    ),
    *("--optim=sgd", "--learning_rate=0.2", "--gradient_checkpointing=false"),
]
BEST = ["--eval_strategy=steps", "--eval_steps=4", "--per_device_eval_batch_size=3", "--load_best_model_at_end"]


@pytest.fixture(scope="module")
def packages(cluster):
    run(ROOT / "tests/cluster/trl")
    return cluster.state / "envs/trl/site-packages"


def container(command, **variables):
    return {"command": command, "env": [{"name": name, "value": value} for name, value in variables.items()]}


def assert_nothing_was_lost(job):
    assert {entry.get("stepsRedone", 0) for entry in job.status["history"]} == {0}
    assert not job.status.get("warnings")


def with_trl(new_job, tmp_path, packages, command, columns, *options, larger=3):
    variables = {"PYTHONPATH": f"/job:{packages}", "HF_HOME": "/job/cache", "HF_HUB_OFFLINE": "1"}
    job = new_job(container=container(["python", f"{packages}/bin/trl", command, *TRL, *options], **variables), **SPEC)
    tiny_model.prepare(job, *columns)
    script = f"{packages}/trl/scripts/{command}.py"
    reference = under_plain_torchrun(
        tmp_path, 2, script, *TRL, *options, before=lambda run: tiny_model.prepare(run, *columns), **variables
    )
    grow_kill_and_shrink(job, larger, 1)
    assert_nothing_was_lost(job)
    return job, reference


def test_trl_sft_with_lora_and_packing(new_job, tmp_path, packages):
    options = ["--use_peft", "--lora_dropout=0", "--packing", "--max_length=16", "--per_device_train_batch_size=2"]
    assert_same_training(*with_trl(new_job, tmp_path, packages, "sft", ["text"], *options, *BEST))


def test_trl_dpo(new_job, tmp_path, packages):
    options = ["--per_device_train_batch_size=4", *BEST]
    assert_same_training(*with_trl(new_job, tmp_path, packages, "dpo", ["prompt", "chosen", "rejected"], *options))


def test_trl_grpo_has_the_same_prompts_and_groups(new_job, tmp_path, packages):
    options = ["--per_device_train_batch_size=6", "--num_generations=4", "--max_completion_length=4"]
    options += ["--reward_funcs=recording.reward"]
    assert_same_samples(*with_trl(new_job, tmp_path, packages, "grpo", ["prompt"], *options))


def test_lightning_with_a_weighted_sampler_early_stopping_and_checkpoints(new_job, tmp_path):
    command = ["/job/with_lightning.py", "weighted", "accumulating", "long"]
    job = new_job(container={"command": ["torchrun", *command]}, **SPEC)
    grow_kill_and_shrink(job, 3, 1)
    assert_nothing_was_lost(job)
    assert_same_training(job, under_plain_torchrun(tmp_path, 2, *command))
    assert job.lines("end")[-1]["totals"] < [20], "it has stopped early"


def test_a_trainer_whose_folder_is_not_shared_keeps_its_steps_in_memory(new_job, tmp_path):
    job = new_job(container={"command": ["torchrun", "/job/with_trainer.py", "own-folder"]}, replicas=2, minReplicas=1)
    gate = Gate(job, 3)
    job.apply()
    gate.wait()
    job.scale(1)
    gate.trains(1)
    gate.open()
    job.reaches("Succeeded")
    assert_nothing_was_lost(job)
    assert "is not shared" in job.event("NoCheckpointDir")["message"]
    run_ranks(reference := Script(tmp_path, "plain"), 2, "with_trainer.py")
    assert_same_training(job, reference)
