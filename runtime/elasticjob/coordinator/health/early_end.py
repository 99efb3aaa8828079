"""Tells whether a script that ends without a step, just after a resize, had any steps left."""

from __future__ import annotations

from elasticjob.protocol.messages import Note, Steps
from elasticjob.protocol.reasons import Reason
from elasticjob.protocol.schedules import differ
from elasticjob.protocol.summaries import RankSummary, Schedule


class EarlyEnd:
    def __init__(self) -> None:
        self._steps: Steps | None = None  # of the last round that took any
        self._was_done = False

    def on_round_end(self, steps: Steps | None, was_done: bool) -> None:
        """`was_done` says whether a rank had left its loops by then."""
        if steps:
            self._steps, self._was_done = steps, was_done

    def is_complete(self, before: Schedule | None, rank: RankSummary) -> bool:
        """Whether the training is known to have reached its end. The library holds a size that would move it."""
        if before and before.last_step and rank.is_numbered:
            return rank.step >= before.last_step or self._was_done
        return self._was_done or (rank.schedule is not None and rank.schedule.is_kept)

    def check(self, before: Schedule | None, rank: RankSummary) -> Note | None:
        """Only what is certain. `before` is the schedule of the last round that trained."""
        now, steps = rank.schedule, self._steps
        if not (before and now and differ(before.world_size, now.world_size, 0)) or self.is_complete(before, rank):
            return None
        ended = f"The world size went from {before.world_size} to {now.world_size}, and the script ended without a step"
        if 0 < now.last_step <= rank.step < before.last_step:
            moved = f"Its last step went from {before.last_step} to {now.last_step}, and it had reached {rank.step}"
            return Note(Reason.NOTHING_TRAINED, f"{ended}. {moved}")
        if steps and 0 < steps.saved < steps.last and not now.last_step:
            return Note(Reason.NOTHING_TRAINED, f"{ended}. At the earlier size, it had trained on after its last save")
        return None
