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
OFFLINE = {"HF_HOME": "/job/cache", "HF_HUB_OFFLINE": "1"}
RUNS = {
    "sft": (["text"], "--use_peft --lora_dropout=0 --packing --max_length=16 --per_device_train_batch_size=2"),
    "dpo": (["prompt", "chosen", "rejected"], "--per_device_train_batch_size=4"),
    "grpo": (["prompt"], "--per_device_train_batch_size=6 --num_generations=4 --max_completion_length=4"),
}


@pytest.fixture(scope="module")
def packages(cluster):
    run(ROOT / "tests/cluster/trl")
    return cluster.state / "envs/trl/site-packages"


def container(command, **variables):
    return {"command": command, "env": [{"name": name, "value": value} for name, value in variables.items()]}


def assert_nothing_was_lost(job):
    assert {entry.get("stepsRedone", 0) for entry in job.status["history"]} == {0}
    assert not job.status.get("warnings")


def options_of(command):
    return [*TRL, *RUNS[command][1].split(), *(["--reward_funcs=recording.reward"] if command == "grpo" else BEST)]


def assert_same(command, run, reference):
    """GRPO samples its answers at random, so only its prompts and their groups can be the same."""
    (assert_same_samples if command == "grpo" else assert_same_training)(run, reference)


@pytest.mark.parametrize(
    "command", ["sft", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("dpo", "grpo"))]
)
def test_trl_through_its_own_command(new_job, tmp_path, packages, command):
    def prepare(run):
        tiny_model.prepare(run, *RUNS[command][0])

    variables, options = {**OFFLINE, "PYTHONPATH": f"/job:{packages}"}, options_of(command)
    job = new_job(container=container(["python", f"{packages}/bin/trl", command, *options], **variables), **SPEC)
    prepare(job)
    grow_kill_and_shrink(job, 3, 1)
    assert_nothing_was_lost(job)
    script = f"{packages}/trl/scripts/{command}.py"
    assert_same(command, job, under_plain_torchrun(tmp_path, 2, script, *options, before=prepare, **variables))


@pytest.mark.parametrize("command", ["dpo", "grpo"])
def test_trl_at_other_sizes(tmp_path, packages, command):
    """Each size is a start of its own, from the last one's checkpoint."""

    def start(run, world, until, **variables):
        (run.folder / "gate").write_text(str(until))
        options = [word.replace("/job", str(run.folder)) for word in options_of(command)]
        variables |= {**OFFLINE, "HF_HOME": run.folder / "cache", "PYTHONPATH": packages, "STOP_AT_GATE": 1}
        run_ranks(run, world, "onlooker.py", f"{packages}/trl/scripts/{command}.py", *options, **variables)

    run, reference = Script(tmp_path, "resized"), Script(tmp_path, "plain")
    for each in (run, reference):
        tiny_model.prepare(each, *RUNS[command][0])
    start(reference, 2, 100)
    for world, until in ((2, 5), (3, 13), (1, 100)):
        start(run, world, until, ELASTICJOB_ATTACH="default", ELASTICJOB_RUN_ID="forked")
    assert run.groups() == [2, 3, 1]
    assert_same(command, run, reference)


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


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_trainer_with_deepspeed_resizes_if_its_state_can_be_converted(new_job, cluster, tmp_path, optimizer):
    run(ROOT / "tests/cluster/deepspeed")
    variables = {"PYTHONPATH": str(cluster.state / "envs/deepspeed"), "DS_ACCELERATOR": "cpu"}
    command = ["/job/with_trainer.py", "zero", optimizer]
    job = new_job(container=container(["torchrun", *command], **variables), **SPEC)
    gate = Gate(job, 3)
    job.apply()
    gate.wait()
    job.scale(1)
    if optimizer == "sgd":
        gate.move_to(8)
        assert "converts only Adam's state" in job.reaches("Running", "False", reason="SizeHeld")["message"]
        return
    gate.trains(1)
    gate.open()
    job.reaches("Succeeded")
    assert_nothing_was_lost(job)
    assert_same_training(job, under_plain_torchrun(tmp_path, 2, *command, **variables))
