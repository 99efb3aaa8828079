"""Which differences between two rounds hold a job's size."""

import dataclasses

import pytest

from elasticjob.protocol.schedules import hold_for
from elasticjob.protocol.summaries import Schedule

OLD = Schedule(
    64, 1000, 0.1, world_size=2, scheduler="StepLR(step_size=9)", epoch_length=500, range_end=8, step_samples=64
)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"learning_rate": 0.15}, "the learning rate from 0.1 to 0.15"),
        ({"last_step": 667}, "the last step from 1000 to 667"),
        ({"range_end": 12}, "the end of the tracked range from 8 to 12"),
        ({"scheduler": "StepLR(step_size=6)"}, "from StepLR(step_size=9) to StepLR(step_size=6)"),
        ({"step_samples": 32}, "from 64 to 32. Step the optimizer once in every sampler.passes items"),
        ({"why_fixed": "Nobody knows"}, "Nobody knows"),
    ],
)
def test_a_broken_schedule_holds_the_old_size_unless_the_size_is_the_same(changes, why):
    hold = hold_for(OLD, dataclasses.replace(OLD, world_size=3, **changes))
    assert why in hold.why
    assert [size for size in range(1, 9) if hold.allows(size)] == [2]
    assert hold_for(OLD, dataclasses.replace(OLD, **changes)) is None


@pytest.mark.parametrize(
    "changes",
    [{"global_batch": 96}, {"epoch_length": 334}, {"last_step": 1003}, {"learning_rate": 0.15, "loaded_rate": 0.1}],
)
def test_these_changes_hold_nothing(changes):
    assert hold_for(OLD, dataclasses.replace(OLD, world_size=3, **changes)) is None


def test_an_epochs_length_counts_where_the_rate_follows_the_steps():
    old = dataclasses.replace(OLD, rate_follows_steps=True)
    assert "from 500 to 334 batches" in hold_for(old, dataclasses.replace(OLD, world_size=3, epoch_length=334)).why


def test_the_message_gives_a_fix_for_each_change():
    old = dataclasses.replace(OLD, scheduler="AcceleratedScheduler(num_training_steps=160)")
    new = dataclasses.replace(OLD, world_size=3, range_end=12, scheduler="AcceleratedScheduler(num_training_steps=240)")
    why = hold_for(old, new).why
    assert "Divide a fixed global batch" in why
    assert "step_scheduler_with_optimizer=False" in why
