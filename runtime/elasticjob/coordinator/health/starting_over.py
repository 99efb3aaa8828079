"""Finds a script that starts from the beginning in a later round, and numbers the steps of one that has no count."""

from __future__ import annotations

from collections.abc import Sequence

from elasticjob.coordinator.health.stack_listing import name_ranks
from elasticjob.protocol.messages import Note, Steps
from elasticjob.protocol.reasons import Reason
from elasticjob.protocol.summaries import RankSummary, Start
from elasticjob.protocol.text import count


def _not_all_resumed(ranks: Sequence[RankSummary], round_number: int) -> Note | None:
    behind = [rank.rank for rank in ranks if rank.has_loaded_optimizer is False]
    if not (behind and any(rank.has_loaded_optimizer for rank in ranks)):
        return None
    some = f"In round {round_number}, {name_ranks(behind, 4)} did not load the optimizer's state, but the others did"
    return Note(Reason.NOT_RESUMED, f"{some}. A shell around torchrun runs only once in each pod, not in each round")


class StartingOver:
    def __init__(self) -> None:
        self.lost_steps: int | None = None  # if this round's script has not resumed
        self._first_checksum = 0.0  # of the weights that the job began with
        self.reached = self._offset = 0
        self._has_saved = self._is_checked = False

    def on_round_end(self, steps: Steps | None) -> None:
        if steps:
            self.reached = steps.last + (0 if steps.first else self._offset)
            self._offset += 0 if steps.first else steps.saved
            self._has_saved |= bool(steps.saved)
        self.lost_steps, self._is_checked = None, False

    def step_of(self, rank: RankSummary) -> int:
        """Without a count of its own, a script is taken to resume from its last torch.save."""
        return rank.step + (0 if rank.is_numbered else self._offset)

    def check(self, start: Start, ranks: Sequence[RankSummary], round_number: int, saved_step: int) -> Note | None:
        """It answers once in each round. `saved_step` is how far the job had got under earlier coordinators."""
        if self._is_checked:
            return None
        self._is_checked = True
        if round_number == 1:
            self._first_checksum = start.checksum
        is_as_new = self._has_saved and not start.has_loaded and 0 != start.checksum == self._first_checksum
        if not (start.ignored or is_as_new):
            return _not_all_resumed(ranks, round_number)
        self.lost_steps, self._offset = self.reached or saved_step, 0
        lost = f", and loses {count(self.lost_steps, 'step')}" * bool(self.lost_steps)
        if start.copy:
            copy = f"A copy is kept in {start.copy}"
        elif start.ignored:
            copy = f"No copy could be made, because {start.why_no_copy}"
        else:
            copy = "No copy could be made, because the script does not save under checkpointDir"
        ignored = f"It did not load {start.ignored or 'what it had saved'}, and may overwrite that"
        restarted = f"The script started again from the beginning in round {round_number}{lost}"
        return Note(Reason.NOT_RESUMED, f"{restarted}. {ignored}. {copy}")
