"""Loops of a script's own: they resume exactly, and the job holds its size where another would change the schedule."""

import pytest

from tests.support.forked_ranks import run_ranks
from tests.support.gate import Gate, grow_kill_and_shrink
from tests.support.job import Script
from tests.support.plain_torchrun import assert_same_training
from tests.support.waiting import wait_for

RESUME = {"from": "*/last.pth.tar", "args": ["--resume", "{path}"]}


def job_of(new_job, *cases, command=None, **spec):
    command = command or ["torchrun", "/job/by_epochs.py", *cases]
    return new_job(container={"command": command}, checkpointDir="/job/saves", **{"minReplicas": 1, **spec})


def plain(tmp_path, *cases):
    reference = Script(tmp_path, "plain")
    run_ranks(reference, 2, "by_epochs.py", *cases)
    return reference


def stopped_at(job, step):
    gate = Gate(job, step)
    job.apply()
    gate.wait()
    return gate


def held_after_growing(job, gate, has_library):
    """The round of three takes no step."""
    job.scale(3)
    if has_library:
        gate.advance_until(lambda: len({line["group"] for line in job.lines("gate")}) == 3 or job.events("SizeHeld"), 3)
    held = job.reaches("Degraded", reason="SizeHeld")
    job.reaches("Running")
    return held["message"]


@pytest.mark.parametrize(
    ("cases", "why"),
    [
        (["track"], "the length of an epoch from 10 to 7 batches"),
        (["track", "epochs-by-size", "rate-by-epoch"], "the end of the tracked range from 6 to 9"),
        ([], "the length of an epoch from 10 to 7 batches"),
    ],
    ids=["rate", "range", "unchanged"],
)
def test_a_job_goes_back_to_the_size_that_keeps_its_schedule(new_job, tmp_path, cases, why):
    job = job_of(new_job, *cases, resume=RESUME)
    gate = stopped_at(job, 14)
    wait_for(lambda: job.status.get("progress"))
    assert why in held_after_growing(job, gate, bool(cases))
    assert job.causes(3) == ["Started", "ScaledUp", "SizeHeld"]
    job.reaches("Resizing", "False")
    job.kill(job.rendezvous["members"][0]["pod"])  # the spare takes its place
    gate.open()
    job.reaches("Succeeded")
    assert set(job.groups()) == {2}
    assert not job.status.get("warnings")
    assert_same_training(job, plain(tmp_path, *{*cases} - {"track"}))


def test_a_held_job_waits_for_its_pods_until_the_change_is_tolerated(new_job):
    job = job_of(new_job, "track")
    gate = stopped_at(job, 14)
    job.scale(1)
    gate.open()
    assert "set replicas to 2 again" in job.reaches("Running", "False", reason="SizeHeld")["message"]
    job.patch(failurePolicy={"tolerate": ["ScheduleChanged"]})
    job.reaches("Succeeded")
    assert job.groups() == [2, 1]
    assert "from 10 to 20 batches" in job.status["warnings"][0]["message"]


@pytest.mark.parametrize("cases", [["track", "prefetching"], []], ids=["track", "unchanged"])
def test_the_fix_that_the_message_names_works(new_job, tmp_path, cases):
    job = job_of(new_job, "fixed-batch", *cases, resume=RESUME)
    grow_kill_and_shrink(job, 3, 1, first_step=14, has_library=bool(cases))
    assert not job.events("SizeHeld")
    assert_same_training(job, plain(tmp_path, "fixed-batch"))
    assert bool(job.lines("start")[-1]["resume"]) != bool(cases)
    assert job.status["history"][-1]["strategy"] == ("HandOver" if cases else "WarmRestart")


def test_enumerate_counts_on_in_the_middle_of_an_accumulation(new_job, tmp_path):
    job = job_of(new_job, "track", "accumulating", minReplicas=2)
    gate = stopped_at(job, 5)
    job.kill(job.rendezvous["members"][1]["pod"])
    gate.open()
    job.reaches("Succeeded")
    assert job.groups() == [2, 2]
    assert_same_training(job, plain(tmp_path, "accumulating"))


def test_a_loop_that_track_cannot_look_into_is_resized_between_epochs(new_job, tmp_path):
    job = job_of(new_job, "track", "opaque", "fixed-batch")
    gate = stopped_at(job, 3)
    assert "directly around the range or the DataLoader" in job.event("DataNotResumable")["message"]
    job.scale(3)
    job.reaches("Degraded", reason="SizeHeld")
    gate.open()
    job.reaches("Succeeded")
    assert job.lines("step", world=3)[0]["step"] in (11, 21)
    assert_same_training(job, plain(tmp_path, "fixed-batch"))


def test_ranks_that_a_shell_has_not_told_to_resume_are_noticed(new_job):
    """The shell runs once in each pod, so only the new pod has the option."""
    option = "$(for file in /job/saves/*/last.pth.tar; do [ -f $file ] && echo --resume $file; done)"
    shell = f"exec ${{TORCHRUN:-torchrun}} /job/by_epochs.py fixed-batch {option}"
    job = job_of(new_job, command=["sh", "-c", shell])
    stopped_at(job, 14)
    (saved,) = (path.read_bytes() for path in job.folder.glob("saves/*/last.pth.tar"))
    job.scale(3)
    assert "A copy is kept" in job.event("NotResumed")["message"]
    assert [path.read_bytes() for path in job.folder.glob("saves/kept-by-elasticjob/*/*/last.pth.tar")] == [saved]
