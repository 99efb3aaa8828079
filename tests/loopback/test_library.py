"""Scripts that use the training library, across resizes and losses."""

import collections
import random

import pytest

from tests.support.commands import library, other_torch
from tests.support.job import merged
from tests.support.reference import finish_and_compare
from tests.support.waiting import wait_for

OWN_CONNECTION = """
import socket
server = socket.create_server(("127.0.0.1", 0))
near, far = socket.create_connection(server.getsockname()), server.accept()[0]
"""


def assert_no_step_was_lost_or_repeated(job):
    numbers = job.step_numbers()
    assert numbers == list(range(1, len(numbers) + 1))


def starts_by_pod(job):
    return collections.Counter(line["pod"] for line in job.lines("start"))


@pytest.mark.parametrize("flags", [["--workers=1"], ["--ddp"]], ids=["in-place", "warm-ddp"])
def test_planned_changes_lose_no_step(new_job, flags):
    chance = random.Random(flags[0])
    job = new_job(minReplicas=1, **library("Auto", *flags)).apply()
    job.trains(2, steps=chance.randint(3, 15))
    job.scale(3)
    members = job.trains(3, steps=chance.randint(3, 15))
    job.delete_pod(members[0])
    assert job.trains(2, steps=1) == members[1:]
    job.trains(3, steps=chance.randint(3, 15))
    job.scale(1)
    job.trains(1, steps=chance.randint(3, 15))
    in_place = "--ddp" not in flags
    assert (set(starts_by_pod(job).values()) == {1}) == in_place
    assert job.strategies(5) == ["Restart", *["InPlace" if in_place else "HandOver"] * 4]

    job.patch(suspend=True)
    wait_for(lambda: not job.pods() and not job.coordinator())
    assert job.status["lastCheckpoint"]["step"] == job.step_numbers()[-1]
    job.patch(suspend=False, replicas=2)
    job.trains(2)
    job.assert_free()
    finish_and_compare(job)

    assert_no_step_was_lost_or_repeated(job)
    by_epoch = collections.defaultdict(list)
    for line in job.lines("step"):
        by_epoch[line["epoch"]] += line["used"]
    *whole, _ = by_epoch.values()
    assert len(whole) >= 3
    assert all(sorted(used) == list(range(203)) for used in whole)
    assert not [event for event in job.events() if event["type"] == "Warning"]


def test_in_place_survivors_outlive_a_kill_a_freeze_and_a_fault(new_job):
    settings = {"replicas": 3, "minReplicas": 2, "rendezvous": {"heartbeatTimeoutSeconds": 2}}
    job = new_job(**settings, **library("InPlace")).apply()
    killed, frozen, survivor = job.trains(3)
    since = job.lines("step")[-1]["time"]
    job.kill(killed)
    assert job.trains(2) == [frozen, survivor]
    gap = job.longest_gap(since)
    job.trains(3)
    assert 0 < job.pauses(3)[1] / 1000 <= gap + 0.1, "the pause in status lies within the gap in the script's log"

    # The script's own connection to a member's address, as to a metrics server, is none of the group's.
    job.order(1, f"{OWN_CONNECTION}\nlog('connected')")
    wait_for(lambda: job.lines("connected"))
    job.signal(frozen, "STOP")
    assert job.trains(2)[0] == survivor
    job.signal(frozen, "CONT")
    assert job.trains(3)[2] == frozen
    job.order(0, "near.send(b'still there'); log('heard', text=far.recv(99).decode())")
    assert wait_for(lambda: job.lines("heard"))[0]["text"] == "still there"

    job.order(1, "raise ValueError('on purpose')")
    wait_for(lambda: job.status["restarts"] == 2)
    job.trains(3)
    assert "on purpose" in job.status["lastFailure"]["message"]
    assert starts_by_pod(job)[survivor] == 1
    steps = [line["step"] for line in job.lines("step", pod=survivor)]
    assert steps == sorted(set(steps))
    finish_and_compare(job)


def test_a_step_that_only_one_survivor_saw_complete_is_applied_by_all(new_job):
    job = new_job(replicas=3, minReplicas=2, **library("InPlace")).apply()
    members = job.trains(3)
    # Rank 0 takes part in the exchange, but misses its end. Rank 2 then dies.
    job.order(
        0,
        "real = dist.all_reduce\n"
        "def torn(tensor):\n"
        "    dist.all_reduce = real; real(tensor); log('torn', step=step.number); raise RuntimeError('reset')\n"
        "dist.all_reduce = torn\n"
        "(FOLDER / 'order.step.2.always').write_text(f'if step.number > {step.number}: os._exit(3)')",
    )
    (torn,) = wait_for(lambda: job.lines("torn"))
    wait_for(lambda: job.status["restarts"])
    (job.folder / "order.step.2.always").unlink()
    job.trains(3)
    assert [line["pod"] for line in job.lines("step", step=torn["step"], rank=1)] == [members[1]]
    assert not job.lines("step", step=torn["step"], rank=0)
    finish_and_compare(job)


def test_a_swap_that_fails_falls_back_to_the_checkpoint(new_job):
    job = new_job(minReplicas=1, **library("InPlace")).apply()
    members = job.trains(2)
    job.order(
        0, "def refuse(*args): raise RuntimeError('no more groups')\ndist.ProcessGroupGloo = refuse; log('armed')"
    )
    wait_for(lambda: job.lines("armed"))
    job.scale(3)
    job.trains(3)
    assert "no more groups" in job.event("SwapFailed")["message"]
    assert [starts_by_pod(job)[pod] for pod in members] == [2, 2]
    finish_and_compare(job)
    assert_no_step_was_lost_or_repeated(job)


def test_a_spare_takes_a_lost_members_place(new_job):
    job = new_job(replicas=3, **library("InPlace", allowedSizes=[2, 4])).apply()
    members = job.trains(2)
    wait_for(lambda: [pod["reason"] for pod in job.rendezvous["waiting"]] == ["Spare"])
    job.reaches("Resizing", "False", reason="AtSize")
    spare = job.rendezvous["waiting"][0]["pod"]
    wait_for(lambda: job.lines("start", pod=spare))
    job.delete_pod(members[0])
    wait_for(lambda: job.lines("step", pod=spare))
    assert job.trains(2) == [members[1], spare]
    assert job.causes(2) == ["Started", "PodLost"]
    job.patch(resize={"allowedSizes": [1, 4]})
    assert job.trains(1) == [members[1]]
    assert job.groups() == [2, 2, 1]
    assert_no_step_was_lost_or_repeated(job)


def test_survivors_below_the_minimum_save_what_they_hold(new_job):
    job = new_job(**library("InPlace")).apply()
    first, second = job.trains(2)
    job.kill(first)
    saved = wait_for(lambda: job.status.get("lastCheckpoint"))
    assert job.trains(2)[0] == second
    assert saved["step"] == min(line["step"] for line in job.lines("step", pod=second, rank=0)) - 1


@pytest.mark.parametrize(
    "command",
    [["/job/steps.py"], ["/job/learn.py", "--ddp"]],
    ids=["no-library", "own-group"],
)
def test_in_place_restarts_a_script_that_cannot(new_job, command):
    settings = merged(library("InPlace"), {"container": {"command": ["torchrun", *command]}})
    job = new_job(minReplicas=1, **settings).apply()
    job.trains(2)
    assert "elasticjob.Run, and leaves the process group to it" in job.event("NotInPlace")["message"]
    job.scale(1)
    job.trains(1)
    job.assert_free()
    assert len(job.events("NotInPlace")) == 1
    assert starts_by_pod(job)[job.trains(1)[0]] == 2


def test_in_place_with_several_processes_a_new_coordinator_and_a_hang(new_job):
    policy = {"hangTimeoutSeconds": 8}
    job = new_job(replicas=1, minReplicas=1, nprocPerNode=2, failurePolicy=policy, **library("InPlace")).apply()
    job.trains(2)
    job.delete_coordinator()
    job.scale(2)
    first = job.trains(4)[0]
    assert starts_by_pod(job)[first] == 2
    job.assert_free()
    job.order(3, "time.sleep(600)")
    assert "for rank 3, which was at order.py:1" in job.event("Hang")["message"]
    job.trains(4)
    finish_and_compare(job)
    assert_no_step_was_lost_or_repeated(job)


@pytest.mark.parametrize("version", ["2.1", "2.16", pytest.param("2.15", marks=pytest.mark.thorough)])
def test_in_place_on_other_releases_of_torch(new_job, cluster, version):
    settings = merged(library("InPlace"), other_torch(cluster, version))
    settings["container"]["command"][1] = "/job/learn.py"
    job = new_job(minReplicas=1, rendezvous={"heartbeatTimeoutSeconds": 2}, **settings).apply()
    frozen, survivor = job.trains(2)
    job.signal(frozen, "STOP")
    assert job.trains(1) == [survivor]
    job.signal(frozen, "CONT")
    assert job.trains(2) == [survivor, frozen]
    assert starts_by_pod(job)[survivor] == 1
    assert not [event for event in job.events() if event["type"] == "Warning"]
    finish_and_compare(job)


def test_a_library_script_that_reads_its_rank_early_is_not_resized_in_place(new_job):
    job = new_job(minReplicas=1, **merged(library("Auto"), {"resize": None}))
    for rank in (0, 1):
        job.order(rank, "log('early', size=os.environ['WORLD_SIZE'])", "start", always=True)
    job.apply().trains(2)
    job.scale(1)
    job.trains(1)
    assert [line["size"] for line in job.lines("early")] == ["2", "2", "1"]
    assert job.strategies(2) == ["Restart", "HandOver"]
    assert "reads WORLD_SIZE before its loop" in job.event("NotInPlace")["message"]
