"""Jobs on defaults that go through a grow, a kill of rank 0 and a shrink, and end as under plain torchrun."""

from tests.support import tiny_model
from tests.support.gate import grow_kill_and_shrink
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


def check_trl(new_job, folder, command, packages, **mounts):
    def prepare(run):
        tiny_model.prepare(run, *RUNS[command][0])

    variables, options = {**OFFLINE, "PYTHONPATH": f"/job:{packages}"}, options_of(command)
    trainer = container(["python", f"{packages}/bin/trl", command, *options], **variables)
    prepare(job := new_job(container=trainer | mounts, **SPEC))
    grow_kill_and_shrink(job, 3, 1)
    assert_nothing_was_lost(job)
    script = f"{packages}/trl/scripts/{command}.py"
    assert_same(command, job, under_plain_torchrun(folder, 2, script, *options, before=prepare, **variables))


def check_lightning(new_job, folder):
    """With a weighted sampler, early stopping and ModelCheckpoint."""
    command = ["/job/with_lightning.py", "weighted", "accumulating", "long"]
    job = new_job(container={"command": ["torchrun", *command]}, **SPEC)
    grow_kill_and_shrink(job, 3, 1)
    assert_nothing_was_lost(job)
    assert_same_training(job, under_plain_torchrun(folder, 2, *command))
    assert job.lines("end")[-1]["totals"] < [20], "it has stopped early"
