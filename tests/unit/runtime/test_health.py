"""What the coordinator makes of the ranks' summaries and stacks."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elasticjob.coordinator.health import blame, slow_ranks, wrong_results
from elasticjob.coordinator.health.culprits import find_culprit
from elasticjob.coordinator.health.stalls import Stalls, seconds_without_work
from elasticjob.coordinator.health.starting_over import StartingOver
from elasticjob.coordinator.health.time_spent import REDONE, STALLS, USEFUL, TimeSpent
from elasticjob.probe.waiting import Waiting
from elasticjob.probe.weights import NonFinite
from elasticjob.protocol.messages import FINISHED_FRAME, Failure, Stack, Steps
from elasticjob.protocol.summaries import Collective, RankSummary, Start

worlds = st.integers(2, 12).flatmap(lambda size: st.tuples(st.just(size), st.integers(0, size - 1)))
GATHER = Collective("0", 41, "all_gather", "[1]", "/app/train.py:30 in main", is_finished=False)


def waiting_in(rank, collective=GATHER, **facts):
    return Stack(rank, [collective.line], True, step=20, is_waiting=True, collectives=[collective], **facts)


def with_odd_one(size, odd):
    return [odd if rank == odd.rank else waiting_in(rank) for rank in range(size)]


@given(worlds)
def test_the_rank_that_makes_another_call_is_the_culprit(world):
    size, odd = world
    other = Collective("0", 41, "all_reduce", "[17]", "/app/train.py:25 in main", is_finished=False, is_usual=False)
    culprit = find_culprit(with_odd_one(size, waiting_in(odd, other)))
    assert (culprit.rank, culprit.reason) == (odd, "CollectiveMismatch")
    assert culprit.sentence.startswith(f"Rank {odd} did not enter the all_gather at train.py:30")


@given(worlds)
def test_the_rank_with_a_new_size_is_the_culprit(world):
    size, odd = world
    larger = Collective("0", 41, "all_gather", "[2]", GATHER.line, is_finished=False, is_usual=False)
    culprit = find_culprit(with_odd_one(size, waiting_in(odd, larger)))
    assert (culprit.rank, culprit.reason) == (odd, "SizeMismatch")


@given(worlds, st.booleans())
def test_a_rank_that_waits_is_never_blamed_with_or_without_a_recorder(world, has_recorder):
    size, odd = world
    stacks = [
        Stack(rank, ["train.py:9 in evaluate"], step=20)
        if rank == odd
        else Stack(rank, [GATHER.line], True, 20, is_waiting=True, collectives=[GATHER] * has_recorder)
        for rank in range(size)
    ]
    timed_out = Failure((odd + 1) % size, 1, "RuntimeError: Timed out waiting 8000ms for recv operation to complete")
    failure = blame.of_symptom(timed_out, stacks)
    assert (failure.rank, failure.reason, failure.is_mistake) == (odd, "WaitedForRank", False)


@given(worlds)
def test_a_rank_that_has_finished_early_is_not_said_to_have_less_data(world):
    size, odd = world
    culprit = find_culprit(with_odd_one(size, Stack(odd, [FINISHED_FRAME], step=20)))
    assert (culprit.rank, culprit.reason) == (odd, "LeftEarly")
    assert "data" not in culprit.sentence


def test_data_is_uneven_only_if_the_loaders_show_it():
    left = Stack(1, ["train.py:40 in main"], step=20, has_left_loop=True, epoch_length=20)
    culprit = find_culprit([waiting_in(0, epoch_length=23), left])
    assert (culprit.reason, culprit.sentence[-37:]) == ("UnevenData", "Their loaders have 20 and 23 batches.")
    assert find_culprit([waiting_in(0, epoch_length=20), left]).reason == "LeftEarly"


def test_ranks_in_one_and_the_same_collective_have_no_culprit():
    assert blame.of_symptom(Failure(0, 1, "Timed out"), [waiting_in(0), waiting_in(1)]) is None


def silent(seconds, waits=(True, True), busy=False, prints=False, taken=100):
    """The ranks that do not wait are busy, or print."""
    return [
        RankSummary(
            rank,
            taken=taken,
            is_waiting=is_waiting,
            seconds_without_work=seconds,
            seconds_without_cpu=0 if busy and not is_waiting else seconds,
            seconds_without_output=0 if (busy or prints) and not is_waiting else seconds,
        )
        for rank, is_waiting in enumerate(waits)
    ]


def first_alarm(stalls, **facts):
    return next((second for second in range(0, 3000, 5) if stalls.check(silent(second, **facts), 1e4 + second)), None)


@pytest.mark.parametrize(
    ("facts", "seconds"),
    [
        ({}, 30),
        ({"waits": (True, False), "prints": True}, 60),
        ({"waits": (False, False)}, 300),
        ({"taken": 0}, 600),
        ({"waits": (True, False), "busy": True}, 1200),
        ({"waits": (False, False), "busy": True}, None),
        ({"waits": (False, False), "prints": True}, None),
    ],
)
def test_how_long_a_silence_may_last(facts, seconds):
    assert first_alarm(Stalls(), **facts) == seconds


@given(st.integers(7, 100))
def test_a_silence_that_the_job_came_out_of_becomes_its_habit(tens):
    stalls = Stalls()
    stalls.check(silent(tens * 5), 0)
    assert not stalls.check(silent(0), 1)
    stalls.begin_round()
    assert first_alarm(stalls) == 25 * tens


def test_printing_does_not_hold_off_the_hang_timeout_while_a_rank_waits():
    assert seconds_without_work(silent(9, (True, False), prints=True)) == 9
    assert seconds_without_work(silent(9, (False, False), prints=True)) == 0


def looked_at(rank, work_seconds, rng, seconds):
    """Each rank's own work takes its time, give or take a tenth, and then it waits for the slowest."""
    waiting, now, look_at = Waiting({}), 0.0, 0.0
    for step in range(10**6):
        works = [each * random.Random(f"{step} {other}").uniform(0.9, 1.1) for other, each in enumerate(work_seconds)]
        while look_at < now + max(works):
            waiting.look({"0": (step + 1, step + (look_at < now + works[rank]))})
            look_at += rng.uniform(0.055, 0.165)
        now += max(works)
        waiting.on_step(max(works))
        if now >= seconds:
            return RankSummary(rank, wait_share=waiting.share())
    raise AssertionError


@pytest.mark.parametrize("step_seconds", [0.2, 3])
@pytest.mark.parametrize("factor", [1.0, 1.3])
def test_a_rank_that_is_30_percent_slower_is_named_in_time_and_an_even_one_never(step_seconds, factor):
    works, rng = [step_seconds, step_seconds * factor, step_seconds], random.Random(0)
    found = slow_ranks.slowest([looked_at(rank, works, rng, max(55, 90 * step_seconds)) for rank in range(3)], None)
    assert found == (None if factor == 1 else (1, pytest.approx(23, abs=7)))


def replicas(*checksums, taken, group=0):
    return [
        RankSummary(rank, step=taken, taken=taken, replicas=group, checksums={"0": 1.0, str(taken): value})
        for rank, value in enumerate(checksums)
    ]


def test_replicas_that_stay_apart_are_named_with_the_odd_rank():
    check = wrong_results.Replicas().check
    assert check(replicas(2.0, 2.5, 2.0, taken=16), 0, False) is None
    note = check(replicas(3.0, 3.5, 3.0, taken=32), 15, False)
    assert note.reason == "ReplicasDiffer"
    assert "rank 1 have differed from those of ranks 0, 2 since step 16" in note.message


@pytest.mark.parametrize("group", [0, None], ids=["local SGD", "sharded"])
def test_ranks_that_average_now_and_then_or_hold_shards_do_not_drift(group):
    check = wrong_results.Replicas().check
    for turn, other in enumerate([2.5, 2.0, 2.5, 2.5, 2.5] if group == 0 else [2.5] * 5, 1):
        assert check(replicas(2.0, other, taken=16 * turn, group=group), 10 * turn, turn == 5) is None


def test_values_count_as_non_finite_only_if_they_stay_so():
    watch = NonFinite()
    for step, is_finite in enumerate([True, False, True, False, False]):
        watch.on_weights(step, is_finite, 3 * step)
    assert (watch.verdict(False), watch.verdict(True)) == (("", 0), ("weights", 3))
    watch = NonFinite()
    for step in range(1, 50):
        watch.on_gradients(step, step == 20)
        assert watch.verdict(True) == ("", 0)
    watch.on_gradients(50, False)
    note = wrong_results.non_finite(
        [RankSummary(non_finite=(found := watch.verdict(False))[0], non_finite_since=found[1])]
    )
    assert note.message.endswith("since step 21, so the scaler skips every step")


@pytest.mark.parametrize(("second", "seconds", "named"), [("weights", 1, "all ranks"), ("", 5, "rank 1")])
def test_the_first_rank_to_report_values_that_are_not_finite_waits_for_the_others(second, seconds, named):
    check, first = wrong_results.NonFiniteRanks().check, RankSummary(rank=1, non_finite="weights")
    assert check([RankSummary(), first], 0, False) is None
    assert f"of {named} have" in check([RankSummary(non_finite=second), first], seconds, False).message


@pytest.mark.parametrize(
    ("saved", "start", "is_named"),
    [
        (40, Start(False, 1.0), True),
        (40, Start(False, 2.0), False),
        (40, Start(True, 1.0), False),
        (0, Start(False, 1.0), False),
    ],
)
def test_a_script_that_saves_elsewhere_and_begins_with_its_first_weights_has_not_resumed(saved, start, is_named):
    starting_over = StartingOver()
    assert starting_over.check(Start(False, 1.0), [], 1, 0) is None
    starting_over.on_round_end(Steps(first=0, last=45, saved=saved))
    note = starting_over.check(start, [], 2, 0)
    assert bool(note and "loses 45 steps" in note.message and "No copy" in note.message) == is_named


@pytest.mark.parametrize(
    ("loaded", "named"), [((True, False, True), "rank 1"), ((True, True), ""), ((False, False), "")]
)
def test_a_rank_that_has_not_loaded_what_the_others_have_is_named(loaded, named):
    ranks = [RankSummary(rank, has_loaded_optimizer=each) for rank, each in enumerate(loaded)]
    note = StartingOver().check(Start(True), ranks, 2, 0)
    assert f"In round 2, {named} did not load" in note.message if named else note is None


@given(
    st.lists(st.tuples(st.sampled_from([USEFUL, STALLS]), st.integers(0, 99), st.integers(0, 99), st.integers(0, 200)))
)
def test_the_seconds_add_up_to_the_wall_time(periods):
    spent, now = TimeSpent(0), 0
    for kind, seconds, slow_percent, redone in periods:
        now += seconds
        spent.count(kind, now, slow_percent)
        spent.move(redone, REDONE)
    assert sum(spent.totals().values()) == pytest.approx(now, abs=2)
    assert all(seconds > 0 for seconds in spent.totals().values())


@pytest.mark.parametrize("is_unfinished", [False, True])
def test_counters_that_stay_behind_after_overlapping_collectives_are_checked_once(is_unfinished):
    waiting, checks = Waiting({}), []
    for _ in range(30):
        waiting.look({"0": (5, 4)}, lambda: checks.append(1) or is_unfinished)
    assert (waiting.is_waiting, len(checks)) == (is_unfinished, 1)
