"""Mistakes inside the training, in scripts that know nothing of ElasticJob. All settings are the defaults.

Most of these take a minute of waiting and little else, so their jobs all start together.
"""

import os
import re
import sys

import pytest
import torch

import elasticjob
from tests.support.cluster import ROOT, run
from tests.support.commands import library, tracked
from tests.support.job import SCRIPT, merged
from tests.support.local_cluster import LocalJob
from tests.support.reference import finish_and_compare
from tests.support.waiting import wait_for

PODS = int(os.environ.get("WATCHED_PODS", 2))
LAST = PODS - 1
WAITS = ("uneven_batches", "skips_a_collective", "slow_rank", "slow_download", "none")
READ_THE_RECORDER = """
import os, sys
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
import torch, torch.distributed as dist
from elasticjob.upstream.pytorch import recorded_collectives
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
def average(): dist.all_reduce(torch.ones(1))
average()
assert "average" in [frame["name"] for frame in recorded_collectives()[-1]["frames"]]
print("torch._inductor" in sys.modules, hasattr(torch, "_inductor"))
dist.destroy_process_group()
"""
OVERLAP = """
import os, time
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
import torch, torch.distributed as dist
from elasticjob.probe.waiting import Waiting
from elasticjob.upstream import process_groups, pytorch
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
waiting, large, small = Waiting({}), torch.ones(1 << 24), torch.ones(1)
while not waiting.is_waiting:  # until the second collective has finished first
    for work in [dist.all_gather([torch.empty_like(each)], each, async_op=True) for each in (large, small)]:
        work.wait()
    time.sleep(0.1)
    waiting.look(pytorch.collective_counters())
for _ in range(20):
    waiting.look(pytorch.collective_counters(), process_groups.has_unfinished_collective)
print(waiting.is_waiting)
dist.destroy_process_group()
"""


def settings(mistake, **variables):
    env = [{"name": name, "value": str(value)} for name, value in {"FOLDER": "/job", **variables}.items()]
    return {"replicas": PODS, "container": {"command": ["torchrun", "/job/mistakes.py", mistake], "env": env}}


def line_of(text):
    lines = (ROOT / "tests/scripts/mistakes.py").read_text().splitlines()
    return f"mistakes.py:{next(number for number, line in enumerate(lines, 1) if text in line)}"


@pytest.fixture(scope="module", autouse=True)
def waiting_jobs(cluster):
    jobs = {name: LocalJob(cluster, name.replace("_", "-"), **settings(name)).apply() for name in WAITS}
    yield jobs
    for job in jobs.values():
        job.remove()


@pytest.fixture
def waiting_job(waiting_jobs, request):
    def get(name):
        request.node.jobs = [waiting_jobs[name]]
        return waiting_jobs[name]

    return get


def warning(job, reason):
    found = wait_for(lambda: [each for each in job.status.get("warnings", []) if each["reason"] == reason], reason)[0]
    assert f"Warning: {found['message']}. {found['advice']}" in job.status["brief"]
    assert found["advice"] in job.event(reason)["message"]
    return found["message"]


def pod_of(job, rank):
    return job.rendezvous["members"][rank]["pod"]


def test_sizes_that_differ_are_named_with_their_line(new_job):
    job = new_job(**settings("sizes_differ")).apply()
    message = job.reaches("Failed", reason="RepeatedError")["message"]
    assert f"Rank {LAST} passed size [96] to all_reduce at {line_of('torch.ones(96')}, but rank" in message
    assert "passed [64]" in message
    assert "Pass the same size on every rank" in message


def test_ranks_that_time_out_are_victims_of_the_one_that_evaluates(new_job):
    job = new_job(**settings("long_evaluation", TIMEOUT=8)).apply()
    failure = wait_for(lambda: job.status.get("lastFailure"))
    assert (failure["rank"], failure["pod"], failure["reason"]) == (0, pod_of(job, 0), "WaitedForRank")
    waited = (
        f"waited in broadcast at {line_of('dist.broadcast')} for rank 0, which was at {line_of('sleep(600)')} in eval"
    )
    assert waited in job.status["brief"]
    assert "among all ranks. Or give init_process_group a timeout" in job.status["brief"]


def test_a_mistake_that_comes_twice_ends_the_job(new_job):
    job = new_job(**settings("unused_parameter")).apply()
    message = job.reaches("Failed", reason="RepeatedError")["message"]
    assert (
        "RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one. A"
        in message
    )
    assert "find_unused_parameters=True" in message
    assert (job.status["restarts"], job.status["lastFailure"]["reason"]) == (1, "UnusedParameter")


@pytest.mark.parametrize(("script", "complaints"), [("odd_optimizers", 0), ("breaks_the_watcher", 1)])
def test_watching_never_harms_the_training(new_job, script, complaints):
    job = new_job(script.replace("_", "-"), **settings(script)).apply()
    job.reaches("Succeeded")
    assert (job.warnings(), job.status["restarts"]) == ([], 0)
    assert job.all_logs().count("no longer watched") == complaints * PODS


@pytest.mark.parametrize("uses_library", [False, True], ids=["plain", "library"])
def test_a_job_that_is_not_watched_resizes_and_succeeds(new_job, uses_library):
    plain = {"container": {"command": ["torchrun", SCRIPT, "--model"]}}
    switch = {"container": {"env": [{"name": "ELASTICJOB_WATCH", "value": "0"}]}}
    job = new_job(minReplicas=1, **merged(library("Auto") if uses_library else plain, switch)).apply()
    job.trains(2)
    for size in (3, 1):
        job.scale(size)
        job.trains(size)
    assert job.strategies(3)[1:] == ["InPlace" if uses_library else "WarmRestart"] * 2
    finish_and_compare(job) if uses_library else job.succeeds()
    assert (job.warnings(), job.status["restarts"], job.status.get("progress")) == ([], 0, None)


def test_the_library_keeps_its_last_good_checkpoint(new_job):
    job = new_job(replicas=1, **library("Auto", "--save-every=2")).apply()
    wait_for(lambda: job.status.get("lastCheckpoint"))
    job.order(0, "log('spoiled', step=run.step); next(model.parameters()).data.fill_(float('nan'))")
    (spoiled,) = wait_for(lambda: job.lines("spoiled"))
    (job.folder / "last-step").write_text(str(spoiled["step"] + 30))
    message = job.reaches("Failed", reason="NonFinite")["message"]
    assert f"NaN or infinite since step {spoiled['step'] + 1}. The last good checkpoint is kept as" in message
    assert job.status["progress"]["loss"] == "nan"
    saved = elasticjob.load(job.folder / "saves")
    assert 0 < saved["step"] <= spoiled["step"]
    assert all(weights.isfinite().all() for weights in saved["model"].values())


@pytest.mark.parametrize(
    ("option", "resize", "why"),
    [
        ("--epochs", {"attach": {"enabled": False}}, "would change the last step from 5000 to 9000"),
        ("--own-loop", {}, "Trainer has its own _inner_training_loop"),
    ],
    ids=["turned-off", "not-understood"],
)
def test_a_trainer_without_the_library_holds_its_size(new_job, option, resize, why):
    job = new_job(**tracked("huggingface", option, script="frameworks.py")).apply(resize=resize)
    wait_for(lambda: job.status.get("progress", {}).get("loss"), seconds=180)
    job.scale(1)
    assert why in job.reaches("Running", "False", reason="SizeHeld")["message"]
    assert job.groups() == [2]


def test_an_error_is_tied_to_the_resize_before_it(new_job):
    job = new_job(**settings("checkpoint_per_size")).apply(minReplicas=1)
    wait_for(lambda: (job.folder / f"of-{PODS}.pt").exists() and job.status.get("progress", {}).get("step", 0) > 10)
    job.scale(PODS + 1)
    message = job.reaches("Failed", reason="RepeatedError")["message"]
    assert "FileNotFoundError" in message
    assert f"trained at world size {PODS}. At world size {PODS + 1}, it fails before its first step" in message
    assert "resize.allowedSizes" in message
    assert job.status["restarts"] == 1


def test_a_checkpoint_is_set_aside_for_a_script_that_does_not_resume(new_job):
    job = new_job(**settings("starts_from_scratch")).apply(minReplicas=1, checkpointDir="/job")
    wait_for(lambda: job.status.get("progress", {}).get("step", 0) > 30)
    job.scale(LAST)
    message = job.reaches("Degraded", reason="NotResumed")["message"]
    assert warning(job, "NotResumed") in message
    assert int(re.search(r"from the beginning in round 2, and loses (\d+) steps", message)[1]) > 30
    assert f"A copy is kept in {job.folder}/kept-by-elasticjob/round-2" in message
    kept = job.folder / "kept-by-elasticjob/round-2/ckpt.pt"
    wait_for(lambda: (job.folder / "ckpt.pt").stat().st_mtime > kept.stat().st_mtime)
    assert not torch.equal(*(torch.load(path)["model"]["weight"] for path in (kept, job.folder / "ckpt.pt")))


def test_a_changed_batch_and_an_ignored_learning_rate_are_named(new_job):
    job = new_job(**settings("batch_per_rank", RATE=0.01)).apply(minReplicas=1, checkpointDir="/job")
    wait_for(lambda: job.status.get("progress", {}).get("step", 0) > 10)
    job.scale(LAST)
    assert f"changed the global batch from {8 * PODS} to {8 * LAST}" in warning(job, "ScheduleChanged")
    job.apply(suspend=True, replicas=LAST).reaches("Suspended")
    reached = job.status["progress"]["step"]
    job.manifest["spec"]["template"]["spec"]["containers"][0]["env"][-1]["value"] = "0.002"
    job.apply(suspend=False)
    assert "learning rate of 0.002, but its checkpoint has replaced that with 0.01" in warning(
        job, "LearningRateIgnored"
    )
    assert len(job.status["warnings"]) == 1
    assert reached > 10


def test_a_rank_that_runs_out_of_data_is_named_although_it_prints(waiting_job):
    job = waiting_job("uneven_batches")
    job.reaches("Degraded", reason="Stalled")
    brief = job.status["brief"]
    assert brief.startswith(f"Training has stalled after step 20. Rank {LAST} left the training loop after 20 steps")
    assert "began step 21 and waited in all_reduce" in brief
    assert f"Rank {LAST} is in {pod_of(job, LAST)}. If its data ran out, give every rank the same number" in brief


def test_a_skipped_collective_is_named_and_the_job_is_not_restarted(waiting_job):
    job = waiting_job("skips_a_collective")
    message = job.reaches("Degraded", reason="Stalled")["message"]
    assert f"Rank {LAST} did not enter the all_gather at {line_of('dist.all_gather')}, in which rank" in message
    assert f"but went on to all_reduce at {line_of('.backward()')}" in message
    assert line_of("dist.all_gather") in message.partition("\n")[2]
    assert (job.status["restarts"], job.rendezvous["round"], job.status["problem"]) == (0, 1, "Stalled")
    progress = wait_for(lambda: job.status["progress"]["seconds"]["stalls"] >= 25 and job.status["progress"])
    assert "stepsPerSecond" not in progress


def test_a_slow_rank_is_named_with_its_node_and_its_cost(waiting_job):
    job = waiting_job("slow_rank")
    message, pod = job.reaches("Degraded", reason="SlowRank")["message"], pod_of(job, LAST)
    assert message.startswith(f"Rank {LAST}, in {pod} on node {job.pods()[pod]['spec']['nodeName']}, is slow")
    assert re.search(r"loses \d+% of its time", message)
    wait_for(lambda: job.status["progress"]["seconds"]["slowRank"])
    job.patch(failurePolicy={"replaceSlowPods": True})
    assert f"It replaces {pod}, and keeps off that node" in job.event("NodeAvoided")["message"]
    wait_for(lambda: pod not in job.pods() and len(job.pods()) == PODS)
    job.assert_free(pod_of(job, 0))


def test_a_slow_download_shows_as_starting_and_raises_no_alarm(waiting_job):
    job = waiting_job("slow_download")
    wait_for(lambda: "rank 0: downloading" in job.status.get("brief", ""), seconds=120)
    brief = job.status["brief"]
    assert brief.startswith(f"Starting. Round 1, world size {PODS}. The script has not reached its first step:")
    assert f"{LAST}: waiting for other ranks, at {line_of('dist.barrier()')} in slow_download" in brief
    assert job.reaches("Running", reason="Starting")
    (job.folder / "downloaded").touch()
    job.reaches("Running", reason="Training")
    assert job.warnings() == []


def test_a_sound_job_shows_its_progress_and_raises_no_alarm(waiting_job):
    job = waiting_job("none")
    progress = wait_for(
        lambda: job.status.get("progress", {}).get("step", 0) > 300 and job.status["progress"], seconds=120
    )
    assert (job.warnings(), job.status.get("problem"), job.condition("Degraded")) == ([], None, {})
    assert float(progress["stepsPerSecond"]) > 0
    seconds = progress["seconds"]
    assert progress["usefulPercent"] == round(100 * seconds["useful"] / sum(seconds.values()))
    assert seconds["useful"] >= 30
    assert seconds["stalls"] == seconds["slowRank"] == seconds["redone"] == 0


def test_reading_the_flight_recorder_does_not_import_the_compiler():
    assert run(sys.executable, "-c", READ_THE_RECORDER).stdout.split() == ["False", "True"]


def test_a_rank_is_idle_after_two_collectives_that_overlapped():
    assert run("timeout", "60", sys.executable, "-c", OVERLAP).stdout == "False\n"
