import json
import os
import re
import signal
import sys

import pytest
import safetensors.torch
import torch

import elasticjob
from tests.support.cluster import ROOT, run
from tests.support.loopback import free_port
from tests.support.waiting import wait_for


def resized_and_not(new_job, tmp_path, name, *arguments, launcher=(sys.executable,), unfinished=None):
    """Runs an example twice: as a job of 2 pods, then 3, then 2 again, and in one process with no operator."""
    job = new_job(name)
    changes = {"replicas": 3, "checkpointDir": f"/checkpoints/{job.folder.name}", "resize": {"allowedSizes": [2]}}
    job.from_example(f"{name}/job.yaml", **changes)
    job.manifest["spec"]["template"]["spec"]["containers"][0]["args"] = list(arguments)
    if unfinished:
        (job.folder / unfinished).mkdir()
        (job.folder / unfinished / "config.json").write_text("{}")
    job.apply().pauses(1, seconds=180)
    if name == "track":  # its first pause ends with DDP's first collective, which may be long before its loop
        wait_for(lambda: "epoch 0" in job.all_logs())
    # Training is held until the spare is warm, so that both resizes come long before the end.
    _, _, script, *_ = job.pids(job.rendezvous["members"][0]["pod"])
    os.kill(script, signal.SIGSTOP)
    wait_for(lambda: [pod["reason"] for pod in job.rendezvous["waiting"]] == ["Spare"], seconds=180)
    os.kill(script, signal.SIGCONT)
    for rounds, size in enumerate((3, 2), 2):
        job.patch(resize={"allowedSizes": [size]})
        job.pauses(rounds, seconds=180)
    job.reaches("Succeeded", seconds=180)
    assert [(entry["cause"], entry["worldSize"]) for entry in job.status["history"]] == [
        *(("Started", 2), ("ScaledUp", 3), ("ScaledDown", 2))
    ]
    assert all(job.pauses(3))
    assert job.strategies(3) == ["Restart", *["InPlace" if name in ("in-place", "track") else "HandOver"] * 2]
    assert job.warnings() == ["CheckpointDamaged"] * bool(unfinished)
    if name != "track":  # the last step of nested loops is not known
        assert job.status["progress"]["step"] == job.status["progress"]["lastStep"]
    assert "no longer watched" not in job.all_logs()

    quick = [] if name == "huggingface" else ["--step-seconds=0"]
    run(
        "env",
        f"ELASTICJOB_CHECKPOINT_DIR={tmp_path}",
        *launcher,
        ROOT / f"examples/{name}/train.py",
        *arguments,
        *quick,
    )
    return job


def plain_torchrun():
    return sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"


def assert_same(resized, plain):
    torch.testing.assert_close(resized, plain, rtol=1e-3, atol=1e-4)


def test_the_in_place_example(new_job, tmp_path):
    job = resized_and_not(new_job, tmp_path, "in-place", "--epochs=16")
    assert job.status["lastCheckpoint"]["step"] == 16 * 15
    assert float(re.search(r"unseen digits: (\S+)", job.all_logs())[1]) > 0.85
    resized, plain = (elasticjob.load(folder)["model"] for folder in (job.folder, tmp_path))
    torch.testing.assert_close(resized, plain, rtol=0, atol=5e-3)  # Adam magnifies rounding where a gradient is near 0


def test_the_track_example(new_job, tmp_path):
    job = resized_and_not(new_job, tmp_path, "track", "--epochs=16", launcher=plain_torchrun())
    resized, plain = (elasticjob.load(folder) for folder in (job.folder, tmp_path))
    assert resized["step"] == 16 * 15
    assert resized["extra"]["best"]["accuracy"] > 0.85
    assert_same(resized["model"], plain["model"])


def test_the_fsdp_example_resumes_at_other_sizes(new_job, tmp_path):
    job = resized_and_not(new_job, tmp_path, "fsdp", "--steps=150", launcher=plain_torchrun())
    resized, plain = elasticjob.load(job.folder), elasticjob.load(tmp_path)
    assert resized["step"] == plain["step"] == 150
    assert_same(resized["model"], plain["model"])
    assert_same(resized["optimizer"]["state"], plain["optimizer"]["state"])


def test_the_lightning_example_reaches_its_last_step(new_job, tmp_path):
    job = resized_and_not(new_job, tmp_path, "lightning", "--epochs=10", launcher=plain_torchrun())
    last = "step-000000180/lightning.ckpt"
    resized, plain = (torch.load(folder / last, weights_only=True) for folder in (job.folder, tmp_path))
    assert resized["global_step"] == job.status["lastCheckpoint"]["step"] == 180
    assert_same(resized["state_dict"], plain["state_dict"])


def test_the_trainer_example_reaches_its_last_step(new_job, cluster, tmp_path):
    if not (model := cluster.state / "envs/model").exists():
        pytest.skip("run tests/cluster/model")
    arguments = f"--model={model}", "--epochs=8"
    job = resized_and_not(new_job, tmp_path, "huggingface", *arguments, unfinished="checkpoint-75")
    assert job.status["lastCheckpoint"]["step"] == 80
    folders = [folder / "checkpoint-80" for folder in (job.folder, tmp_path)]
    logs = [json.loads((folder / "trainer_state.json").read_text())["log_history"] for folder in folders]
    schedules = [[(line["step"], line["epoch"], line["learning_rate"]) for line in log] for log in logs]
    assert schedules[0] == schedules[1]
    assert logs[0][-1]["grad_norm"] == pytest.approx(logs[1][-1]["grad_norm"], rel=0.02)
    resized, plain = (safetensors.torch.load_file(folder / "model.safetensors") for folder in folders)
    assert_same(resized["classifier.weight"], plain["classifier.weight"])
