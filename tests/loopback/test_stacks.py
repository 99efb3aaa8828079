"""The fine-tuning stacks that bring their own releases of transformers, each through its own command line."""

import json
import sys

import pytest

from tests.support import tiny_model
from tests.support.cluster import ROOT, run
from tests.support.gate import grow_kill_and_shrink
from tests.support.plain_torchrun import assert_same_training, under_plain_torchrun

pytestmark = pytest.mark.thorough
COMMON = {
    "output_dir": "saves",
    "max_steps": 24,
    "logging_steps": 3,
    "save_steps": 4,
    "learning_rate": 0.2,
    "gradient_accumulation_steps": 2,
    "lora_dropout": 0.0,
    "bf16": False,
    "fp16": False,
}
OF_TRAINER = {"per_device_train_batch_size": 2, "optim": "sgd", "use_cpu": True, "report_to": "none"}


def assert_same_through(new_job, cluster, tmp_path, stack, program, module, config, columns):
    run(ROOT / "tests/cluster/stacks", stack)
    packages = cluster.state / f"envs/{stack}/site-packages"
    variables = {"PYTHONPATH": f"/job:{packages}", "HF_HOME": "/job/cache", "HF_HUB_OFFLINE": "1"}
    variables |= {"ACCELERATE_USE_CPU": "true", "MODELSCOPE_CACHE": "/job/cache"}

    def prepare(each):
        tiny_model.prepare(each, *columns)
        (each.folder / "data/dataset_info.json").write_text(json.dumps({"words": {"file_name": "train.jsonl"}}))
        if stack == "llamafactory":  # it imports that for audio alone, and PyPI has no build for CPUs
            (each.folder / "torchaudio.py").touch()
        (each.folder / "config.yaml").write_text(json.dumps({**COMMON, **config}))

    command = [sys.executable, f"{packages}/bin/{program[0]}", program[1], "config.yaml"]
    env = [{"name": name, "value": value} for name, value in variables.items()]
    container = {"command": command, "workingDir": "/job", "env": env}
    job = new_job(container=container, replicas=2, minReplicas=1, checkpointDir="/job/saves")
    prepare(job)
    reference = under_plain_torchrun(tmp_path, 2, *module, before=prepare, **variables)
    grow_kill_and_shrink(job, 3, 1)
    assert {entry.get("stepsRedone", 0) for entry in job.status["history"]} == {0}
    assert_same_training(job, reference)
    return job


def test_llamafactory(new_job, cluster, tmp_path):
    config = {"model_name_or_path": "model", "dataset": "words", "dataset_dir": "data", "template": "empty"}
    config |= {"stage": "sft", "do_train": True, "finetuning_type": "lora", "overwrite_output_dir": True, **OF_TRAINER}
    program, module = ["llamafactory-cli", "train"], ["-m", "llamafactory.launcher", "config.yaml"]
    columns = ["instruction", "input", "output"]
    assert_same_through(new_job, cluster, tmp_path, "llamafactory", program, module, config, columns)


def test_swift(new_job, cluster, tmp_path):
    config = {"model": "model", "model_type": "llama", "template": "default", "dataset": "data/train.jsonl"}
    config |= {"torch_dtype": "float32", "dataloader_num_workers": 0, "ddp_backend": "gloo", **OF_TRAINER}
    options = [word for name, value in {**COMMON, **config}.items() for word in (f"--{name}", str(value))]
    module = ["-m", "swift.cli.sft", *options]
    job = assert_same_through(
        new_job, cluster, tmp_path, "swift", ["swift", "sft"], module, config, ["query", "response"]
    )
    assert len(list((job.folder / "saves").iterdir())) == 1
