"""However people start their script, it joins one world, or the job says what to change."""

import re

import pytest

from tests.support.commands import library
from tests.support.job import SCRIPT

LIGHTNING = """
import os, lightning, torch

class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        return self.line(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

trainer = lightning.Trainer({}max_steps=5, barebones=True)
trainer.fit(Line(), torch.utils.data.DataLoader(torch.ones(64, 1)))
print("trained in a world of", trainer.world_size)
"""
SPAWN_ON_LOCALHOST = """
import torch, torch.distributed as dist

def train(rank):
    dist.init_process_group("gloo", init_method="tcp://localhost:0", rank=rank, world_size=1)
    model = torch.nn.Linear(1, 1)
    torch.optim.SGD(model.parameters(), lr=0.1).step()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=1)
"""


def with_script(new_job, code, command, **spec):
    job = new_job(container={"command": [*command, "/job/own.py"]}, **spec)
    (job.folder / "own.py").write_text(code)
    return job.apply()


def test_every_launcher_joins_the_same_world(new_job):
    launchers = [
        f"exec python -m torch.distributed.launch {SCRIPT}",
        f"exec python -m torch.distributed.launch --use-env {SCRIPT}",
        f"bash -c 'cd /tmp && python -m torch.distributed.run {SCRIPT}'",
        "sh /job/start.sh",
        f"exec accelerate launch --multi_gpu --num_processes=2 --num_machines=2 --main_process_ip=nowhere "
        f"--machine_rank=1 {SCRIPT}",
    ]
    cases = " ".join(f"*-{number}) {launcher};;" for number, launcher in enumerate(launchers))
    job = new_job("mixed", replicas=5, container={"command": ["sh", "-c", f"case $POD in {cases} esac"]})
    (job.folder / "start.sh").write_text(f"torchrun --nnodes=1 --master-addr=localhost {job.folder}/steps.py\n")
    job.apply().trains(5, seconds=180)
    arguments = {line["pod"]: line["argv"] for line in job.lines("start")}
    assert arguments == {f"mixed-worker-{n}": ["--local-rank=0"] * (n == 0) for n in range(5)}
    assert job.groups() == [5]
    job.succeeds()


@pytest.mark.parametrize(("example", "world"), [("accelerate", 2), ("spawn", 4)])
def test_an_example_forms_one_world(new_job, example, world):
    job = new_job(example).from_example(f"{example}/job.yaml").apply()
    job.reaches("Succeeded", seconds=180)
    ranks = re.findall(rf"rank (\d) of {world}: slope 3.00", job.all_logs())
    assert sorted(map(int, ranks)) == list(range(world))


def test_lightning_that_is_not_attached_is_told_what_to_change_and_then_forms_one_world(new_job):
    alone = {"resize": {"attach": {"enabled": False}}}
    job = with_script(new_job, LIGHTNING.format(""), ["torchrun"], **alone)
    message = job.reaches("Failed", reason="LoneWorld", seconds=180)["message"]
    settings = re.search(r"Give Trainer (.*GROUP_WORLD_SIZE\S\]\))", message)[1].replace(" and ", ", ")
    job.remove()
    job = with_script(new_job, LIGHTNING.format(f"{settings}, "), ["torchrun"], **alone)
    job.reaches("Succeeded", seconds=180)
    assert job.all_logs().count("trained in a world of 2") == 2


def test_a_script_that_spawns_a_world_of_its_own(new_job):
    job = with_script(new_job, SPAWN_ON_LOCALHOST, ["python"], launcher="Operator")
    assert "Use the MASTER_ADDR" in job.reaches("Failed", reason="LoneWorld")["message"]


def test_the_operator_launches_a_script_warm(new_job):
    job = new_job("no-launcher").from_example("no-launcher/job.yaml").apply()
    job.pauses(1)
    job.scale(1)
    job.reaches("Succeeded")
    assert job.causes(2) == ["Started", "ScaledDown"]
    assert not job.events("ColdStart")
    assert float(re.search(r"unseen digits: (\S+)", job.logs("no-launcher-worker-0"))[1]) > 0.8


def test_the_operator_launches_any_program_with_its_words_intact(new_job):
    words = ["--n", "${local_rank}", "$$$$", "two words"]
    command = ["sh", "-c", 'echo "rank $RANK.$LOCAL_RANK of $WORLD_SIZE: $1|$2|$3|$4"', "sh", *words]
    job = new_job(launcher="Operator", nprocPerNode=2, container={"command": command}).apply()
    job.reaches("Succeeded")
    assert sorted(re.findall(r"\] (rank \S+ of 4: .*)", job.all_logs())) == [
        f"rank {rank}.{rank % 2} of 4: --n|${{local_rank}}|$$|two words" for rank in range(4)
    ]


def test_two_launchers_are_refused(new_job):
    job = new_job(launcher="Operator").apply()
    assert "starts a launcher too" in job.reaches("Failed", reason="DoubleLaunch")["message"]


def test_the_slurm_example(new_job):
    job = new_job("from-slurm").from_example("slurm/job.yaml").apply()
    job.reaches("Succeeded", seconds=180)
    logs = job.all_logs()
    places = sorted(re.findall(r"task (\d) of 4 is task (\d) of node (\d)", logs))
    assert places == [("0", "0", "0"), ("1", "1", "0"), ("2", "0", "1"), ("3", "1", "1")]
    assert logs.count("slope 3.00") == 4


@pytest.mark.parametrize("strategy", ["WarmRestart", "InPlace"])
def test_slurms_variables_are_true_in_each_round(new_job, strategy):
    job = new_job(slurmEnv=True, minReplicas=1, rejoin={"policy": "Never"}, **library(strategy)).apply()
    first, second = job.trains(2)
    addresses = [job.pods()[pod]["status"]["podIP"] for pod in (first, second)]
    names = ["PROCID", "NTASKS", "NODEID", "JOB_NODELIST", "TASKS_PER_NODE", "RESTART_COUNT"]
    before = job.variables(2)[1]
    assert [before[f"SLURM_{name}"] for name in names] == ["1", "2", "1", ",".join(addresses), "1(x2)", "0"]
    job.delete_pod(first)
    job.trains(1)
    (after,) = job.variables(1)
    assert [after[f"SLURM_{name}"] for name in names] == ["0", "1", "0", addresses[1], "1", "1"]
    assert after["SLURM_JOB_ID"] == before["SLURM_JOB_ID"]
