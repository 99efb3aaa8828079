"""The code for GPUs, on a backend that fails as NCCL does."""

import pytest

from tests.support.commands import library, tracked
from tests.support.job import SCRIPT, merged
from tests.support.local_cluster import LocalJob
from tests.support.nccl import cut_link, on_nccl_model
from tests.support.reference import finish_and_compare
from tests.support.steering import kill_at, ways
from tests.support.waiting import wait_for

PLAIN = {"container": {"command": ["torchrun", SCRIPT, "--model"]}}
AS_ON_OLD_TORCH = "import nccl_model; del nccl_model.ProcessGroupNCCL.get_error"
LOSE_LINK_UNNOTICED = """
elasticjob.training.group.in_place.swap_nccl.DEADLINE_SECONDS = 1
(FOLDER / 'cut-link.2').touch()
"""
DIE_WHILE_CONNECTING = "import nccl_model; nccl_model.Ring = lambda *_: os.kill(os.getpid(), 9)"
FAIL_TO_ABORT = "import nccl_model; nccl_model.ProcessGroupNCCL.abort = lambda self: 1 / 0"
OWN_COLLECTIVE = "log('entered'); dist.all_reduce(t := torch.ones(7)); t.sum(); log('left', of=dist.get_world_size())"


@pytest.fixture(scope="module", autouse=True)
def stalled_job(cluster):
    """It waits for half a minute, so it does that beside the other tests."""
    job = LocalJob(cluster, "nccl-stall", **on_nccl_model(PLAIN)).apply()
    job.trains(2, steps=8)
    job.order(1, "dist.all_gather([torch.empty(1)] * 2, torch.ones(1))")
    yield job
    job.remove()


def in_place(**resize):
    settings = on_nccl_model(merged(tracked(), library("InPlace", **resize)))
    settings["container"]["env"] = []  # the library itself must shorten the watchdog's wait
    return settings


def prepare(job, ranks, code):
    seen = len(job.lines("prepared"))
    for rank in ranks:
        job.order(rank, f"{code}; log('prepared')")
    wait_for(lambda: len(job.lines("prepared")) == seen + len(ranks))


def recovers(job, fault):
    job.pauses(rounds := job.rendezvous["round"])
    fault()
    job.pauses(rounds + 1)
    job.trains(3)


def test_the_hand_over_keeps_every_step_and_no_garbage(new_job):
    job = new_job(replicas=3, **on_nccl_model(tracked("--logs-loss"))).apply()
    job.trains(3)
    for rank, moment in enumerate(["backward", "logging"]):
        kill_at(job, moment, rank, 3)
    recovers(job, lambda: cut_link(job, 2))
    prepare(job, range(3), AS_ON_OLD_TORCH)
    recovers(job, lambda: cut_link(job, 2))
    assert set(ways(job)) == {("HandOver", 0)}
    assert job.status["history"][-1]["fallback"] == "the model is not on the CPU"
    finish_and_compare(job)


def test_in_place_outlives_lost_peers_and_lost_links_and_applies_no_garbage(new_job):
    job = new_job(replicas=3, **in_place()).apply()
    first, second, _ = job.trains(3)
    assert "never been tested on a GPU" in job.event("InPlaceOnGpu")["message"]

    prepare(job, [2], DIE_WHILE_CONNECTING)
    job.order(0, OWN_COLLECTIVE)
    wait_for(lambda: job.lines("entered"))
    job.cluster.signal(frozen := job.pods()[second], "STOP")
    job.event("Killed")
    job.cluster.signal(frozen, "CONT")
    job.trains(3)
    assert [line["of"] for line in job.lines("left")] == [3]
    assert len(job.lines("start", pod=first)) == 1

    recovers(job, lambda: cut_link(job, 2))
    job.event("SwapFailed")
    recovers(job, lambda: job.order(2, LOSE_LINK_UNNOTICED))
    finish_and_compare(job)


def test_a_process_whose_abort_fails_is_restarted(new_job):
    job = new_job(**in_place(drainSeconds=1)).apply()
    first, _ = job.trains(2)
    prepare(job, [0], FAIL_TO_ABORT)
    kill_at(job, "step", 1, 2)
    assert "NCCL could not be aborted: division by zero" in job.logs(first)
    assert ways(job) == [("HandOver", 0)]
    finish_and_compare(job)


def test_a_hang_names_the_rank_that_the_others_wait_for(new_job):
    job = new_job(**on_nccl_model(PLAIN)).apply()
    job.trains(2)
    job.order(1, "log('asleep'); time.sleep(600)")
    wait_for(lambda: job.lines("asleep"))
    job.patch(failurePolicy={"hangTimeoutSeconds": 2})
    message = job.event("Hang")["message"]
    assert "Rank 0 waited in all_reduce at steps.py:" in message
    assert "for rank 1, which was at order.py:1" in message


def test_a_stall_names_the_rank_that_is_out_of_step(stalled_job, request):
    request.node.jobs = [stalled_job]
    message = stalled_job.reaches("Degraded", reason="Stalled")["message"]
    assert "Rank 1 did not enter the all_reduce at steps.py:" in message
    assert "but went on to all_gather at order.py:1" in message
    assert stalled_job.rendezvous["round"] == 1
