"""When a wrong result becomes certain, and which checkpoint is then kept."""

import os

import pytest

from elasticjob.coordinator.health import wrong_results
from elasticjob.coordinator.health.early_end import EarlyEnd
from elasticjob.probe import last_good
from elasticjob.probe.weights import NonFinite
from elasticjob.protocol.messages import Note, Phase, Resumed, Steps
from elasticjob.protocol.summaries import RankSummary, Schedule, Summary
from tests.unit.runtime.test_round_manager import Job


@pytest.mark.parametrize(("step_seconds", "steps"), [(0.125, 481), (1, 200), (60, 20)])
def test_weights_get_both_steps_and_time_to_recover(step_seconds, steps):
    watch = NonFinite()
    for step in range(steps):
        assert not watch.stays()
        watch.on_weights(step, False, step * step_seconds)
    assert watch.stays()
    watch.on_weights(steps, True, 1e6)
    assert not watch.stays()


def test_a_scaler_is_given_up_only_when_its_scale_is_gone():
    watch = NonFinite()
    for step in range(200):
        assert not watch.stays()
        watch.on_gradients(step, False)
    assert watch.stays()


@pytest.mark.parametrize("is_alone", [False, True])
def test_one_model_of_a_sweep_may_diverge(is_alone):
    ranks = [RankSummary(is_alone=is_alone), RankSummary(1, is_alone=is_alone, non_finite="weights")]
    assert wrong_results.stays_non_finite(ranks, is_final=True) != is_alone


def test_the_job_fails_while_it_runs_but_only_once_its_checkpoint_is_copied():
    job = Job()

    def wrong(**facts):
        for rank, pod in enumerate(job.states):
            job.manager.on_summary(pod, Summary(1, [RankSummary(rank, taken=9, non_finite="weights", **facts)]))
        return [note.message.rpartition(". ")[2] for note in job.run(1.1).wrong]

    assert wrong() == wrong(stays_non_finite=True, last_good=None) == []
    assert wrong(stays_non_finite=True, last_good="It is kept") == ["It is kept"]


def test_the_end_is_never_seen_without_its_weights():
    job = Job()
    for rank, pod in enumerate(job.states):
        last = Summary(1, [RankSummary(rank, taken=9, non_finite="weights")])
        job.report(pod, phase=Phase.FINISHED, resumed=Resumed.STEP, last_summary=last)
    view = job.run(0.1)
    assert view.finish
    assert [note.reason for note in view.wrong] == ["NonFinite"]


@pytest.mark.parametrize(
    ("taken", "seconds", "shares", "is_certain"),
    [(999, 900, False, False), (1001, 59, False, False), (1001, 60, False, True), (1001, 60, True, False)],
)
def test_a_script_that_leaves_ddp_out_gets_time_to_average_its_weights(taken, seconds, shares, is_certain):
    replicas = wrong_results.Replicas()
    for steps, now in ((1, 0), (taken, seconds)):
        facts = {"step": steps, "taken": steps, "replicas": 0, "bypasses_ddp": True, "shares_weights": shares}
        ranks = [RankSummary(rank, checksums={"0": 1.0, str(steps): 2.0 + rank}, **facts) for rank in range(2)]
        note = replicas.check(ranks, now, False)
    assert (note.reason, replicas.is_certain) == ("NoGradientExchange", is_certain)


@pytest.mark.parametrize(
    ("old_end", "new_end", "steps", "was_done", "verdict"),
    [
        (800, 400, Steps(1, 500, 0), False, "early"),
        (500, 400, Steps(1, 500, 0), False, "complete"),
        (800, 400, Steps(1, 500, 0), True, "complete"),  # it had stopped early by itself
        (0, 0, Steps(1, 510, 500), False, "early"),
        (0, 0, Steps(1, 510, 500), True, "complete"),
        (0, 0, Steps(1, 500, 500), False, "unknown"),
        (0, 0, Steps(1, 500, 0), False, "unknown"),
    ],
)
def test_an_end_is_early_only_if_steps_were_certainly_left(old_end, new_end, steps, was_done, verdict):
    end, before = EarlyEnd(), Schedule(last_step=old_end, world_size=2)
    end.on_round_end(steps, was_done)
    rank = RankSummary(step=500, is_numbered=True, schedule=Schedule(last_step=new_end, world_size=4))
    assert (bool(end.check(before, rank)), end.is_complete(before, rank)) == (verdict == "early", verdict == "complete")


def write(folder, **times):
    for name, at in times.items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        path.write_text(name)
        os.utime(path, (at, at))


def test_a_folder_that_was_finished_too_late_is_passed_over(tmp_path):
    write(tmp_path, **{"checkpoint-10/model.bin": 10, "checkpoint-10/state.json": 11})
    write(tmp_path, **{"checkpoint-20/model.bin": 20, "checkpoint-20/optimizer.pt": 30})
    kept = tmp_path / "kept-by-elasticjob/last-good-1/checkpoint-10"
    assert last_good.keep(tmp_path, 25) == f"The last good checkpoint is kept as {kept}"
    assert sorted(path.name for path in kept.iterdir()) == ["model.bin", "state.json"]
    assert last_good.keep(tmp_path, 5) == f"{tmp_path} holds no checkpoint from before that"


def test_a_file_that_is_overwritten_during_its_copy_is_not_called_good(tmp_path, monkeypatch):
    write(tmp_path, **{"last.pt": 10})
    monkeypatch.setattr(last_good.shutil, "copy2", lambda path, target: (target.touch(), path.touch()))
    assert last_good.keep(tmp_path, 25).startswith("The script overwrote")
    assert not list((tmp_path / "kept-by-elasticjob").iterdir())


def test_a_changed_batch_counts_only_with_a_step_at_that_size():
    job, note = Job(), Note("GlobalBatchChanged", "from 6 to 9")
    job.report("a", notes=[note])
    assert job.run(1).notes == []
    job.report("a", resumed=Resumed.STEP)
    assert job.run(0.1).notes == [note]
