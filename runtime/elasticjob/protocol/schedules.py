"""Whether a training stays the same at another world size."""

from __future__ import annotations

import math

from elasticjob.protocol.summaries import Hold, Schedule

_ROUNDING = 0.01  # of a length, in a script that divides its global batch among the ranks
_SAME_BATCH = "Divide a fixed global batch by the world size, as elasticjob.Sampler does"
_ALL_PASSES = "Step the optimizer once in every sampler.passes items, or leave micro_batch out"
_SAME_SCHEDULER = (
    "Give the scheduler counts that do not depend on the world size, and step it once in each update. With accelerate, "
    "that needs step_scheduler_with_optimizer=False"
)
_CONSTANTS = "Make that value the same at every world size"


def differ(old: float, new: float, tolerance: float = 1e-4) -> bool:
    """0 stands for unknown."""
    return bool(old and new) and not math.isclose(old, new, rel_tol=tolerance)


def changes(old: Schedule, new: Schedule) -> list[str]:
    """What the new world size would break. A global batch that follows the size is no such thing."""
    found = []
    if differ(old.learning_rate, new.learning_rate) and not new.loaded_rate:
        found.append(f"the learning rate from {old.learning_rate:g} to {new.learning_rate:g}")
    if differ(old.last_step, new.last_step, _ROUNDING):
        found.append(f"the last step from {old.last_step} to {new.last_step}")
    if differ(old.range_end, new.range_end, 0):
        found.append(f"the end of the tracked range from {old.range_end} to {new.range_end}")
    if differ(old.step_samples, new.step_samples, _ROUNDING):
        found.append(f"the samples in a step from {old.step_samples} to {new.step_samples}")
    if old.scheduler and new.scheduler and old.scheduler != new.scheduler:
        found.append(f"the scheduler from {old.scheduler} to {new.scheduler}")
    if old.rate_follows_steps and differ(old.epoch_length, new.epoch_length, _ROUNDING):
        lengths = f"from {old.epoch_length} to {new.epoch_length} batches"
        found.append(f"the length of an epoch {lengths}, while the learning rate follows the steps")
    return found


def hold_for(old: Schedule, new: Schedule) -> Hold | None:
    """Keeps the old size, if the new one would change the training."""
    if not differ(old.world_size, new.world_size, 0):
        return None
    if new.why_fixed:
        return Hold.at(old.world_size, new.why_fixed)
    if not (found := changes(old, new)):
        return None
    what = f"A world size of {new.world_size} would change {', and '.join(found)}"
    return Hold.at(old.world_size, ". ".join([what, *_fixes(old, new)]))


def _fixes(old: Schedule, new: Schedule) -> list[str]:
    if differ(old.step_samples, new.step_samples, _ROUNDING):
        return [_ALL_PASSES]
    has_other_epochs = differ(old.epoch_length, new.epoch_length, _ROUNDING) or differ(old.range_end, new.range_end, 0)
    is_accelerated = old.scheduler != new.scheduler and "AcceleratedScheduler" in new.scheduler
    return [_SAME_BATCH] * has_other_epochs + [_SAME_SCHEDULER] * is_accelerated or [_CONSTANTS]
