"""What is said of a round that does not train yet, and of stacks inside a framework."""

import dataclasses

import pytest

from elasticjob.coordinator.health.culprits import describe, find_culprit
from elasticjob.coordinator.health.starting import why_they_cannot_meet
from elasticjob.probe.errors import end_of_traceback
from elasticjob.protocol.frames import own_frames, own_lines, trace_of
from elasticjob.protocol.messages import Resumed, Stack
from elasticjob.protocol.summaries import Collective, Meeting, RankSummary, Summary, Whereabouts
from tests.unit.runtime.test_round_manager import Job

MASTER = "10.0.0.1:29500"


def idle(rank, seconds, where=None, **facts):
    times = dict.fromkeys(("seconds_without_work", "seconds_without_cpu", "seconds_without_output"), seconds)
    return RankSummary(rank, whereabouts=where, is_starting=True, **times, **facts)


def view_after(job, seconds, *ranks):
    for pod, rank in zip(job.states, ranks, strict=True):
        job.manager.on_summary(pod, Summary(1, [rank]))
    return job.run(seconds)


def test_a_slow_start_is_listed_after_a_minute_and_is_no_stall():
    job = Job()
    ranks = [idle(0, 0, Whereabouts("a.py:1", downloads=True)), idle(1, 0, Whereabouts("a.py:2"))]
    ranks.append(idle(2, 5000, Whereabouts("a.py:3"), is_waiting=True))
    view = view_after(job, 50, *ranks)
    assert (view.is_starting, view.whereabouts) == (True, "")
    view = job.run(10)
    assert view.whereabouts.splitlines() == [
        "rank 0: downloading, at a.py:1",
        "rank 1: working, at a.py:2",
        "rank 2: waiting for other ranks, at a.py:3",
    ]
    assert view.problems == []
    job.report("a", resumed=Resumed.STEP)
    assert ((view := job.run(0.1)).is_starting, view.whereabouts) == (False, "")


def test_a_script_without_an_optimizer_stops_starting():
    ranks = [dataclasses.replace(idle(rank, 0), is_starting=rank > 0) for rank in range(3)]
    assert not view_after(Job(), 1.1, *ranks).is_starting


@pytest.mark.parametrize(("seconds", "is_stalled"), [(599, False), (600, True)])
def test_ranks_that_all_wait_in_a_start_may_have_a_slow_network(seconds, is_stalled):
    view = view_after(Job(), 3, *(idle(rank, seconds, is_waiting=True) for rank in range(3)))
    assert [note.message.startswith("The script is stuck before") for note in view.problems] == [True] * is_stalled


@pytest.mark.parametrize(
    ("first", "second", "in_first_pod", "cause"),
    [
        (("10.0.0.1", 29500, 0, 2), ("10.0.0.1", 29500, 1, 2), 1, ""),
        (("localhost", 5, 0, 2), None, 1, ""),  # the second rank may still come
        (("localhost", 5, 0, 2), ("localhost", 5, 1, 2), 2, ""),
        (("localhost", 5, 0, 2), ("localhost", 5, 1, 2), 1, "which is another machine in each pod"),
        (("localhost", 5, 0, 2), ("localhost", 6, 1, 2), 2, "rank 0 at localhost:5, rank 1 at localhost:6"),
        (("10.0.0.1", 29500, 0, 8), ("10.0.0.1", 29500, 1, 8), 1, "Rank 0 of 2 has called itself rank 0 of 8"),
    ],
)
def test_why_ranks_cannot_meet(first, second, in_first_pod, cause):
    ranks = [idle(rank, 5, Whereabouts(meeting=each and Meeting(*each))) for rank, each in enumerate([first, second])]
    why = why_they_cannot_meet(ranks, MASTER, in_first_pod)
    assert (cause in why, bool(why)) == (True, bool(cause))


def test_a_call_from_inside_a_framework_is_traced_to_where_its_rank_went_another_way():
    def stack(rank, kind, *files):
        files = [*files, "fw/loop.py", "fw/trainer.py", "/app/train.py"]
        frames = [(file if file[0] == "/" else f"/lib/site-packages/{file}", len(file), "f") for file in files]
        call = Collective("0", 9, kind, "[]", own_frames(frames)[0], is_finished=False, is_usual=False)
        return Stack(rank, own_frames(frames), True, is_waiting=True, collectives=[call], trace=trace_of(frames))

    stacks = [
        stack(0, "all_reduce", "torch/c10d.py", "fw/sync.py", "fw/a.py", "fw/b.py", "fw/bar.py"),
        stack(1, "barrier", "torch/c10d.py", "/app/metrics.py"),
    ]
    sentence, *listing = describe(find_culprit(stacks), stacks).splitlines()
    assert "all_reduce at train.py:13 (from fw/bar.py:9 in f)" in sentence
    assert sentence.endswith("went on to barrier at metrics.py:15.")
    shown = [line.strip().partition(":")[0] for line in listing[listing.index("rank 0:") + 1 :]]
    assert shown == ["torch/c10d.py", "fw/sync.py", "fw/b.py", "fw/bar.py", "/app/train.py"]


def test_a_long_traceback_keeps_the_scripts_own_line():
    deep = [f'  File "/lib/site-packages/fw/{depth}.py", line 1, in f\n    g()\n' for depth in range(99)]
    text = end_of_traceback(['  File "/app/train.py", line 7, in main\n', *deep, "ValueError: no\n"])
    assert (own_lines(text), text.endswith("ValueError: no"), len(text) <= 2000) == (
        [("/app/train.py", "7")],
        True,
        True,
    )
