"""How the ranks agree at which step to drain, to copy shards or to save."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

from elasticjob.training.group.process_group import ProcessGroup

_SECONDS_BETWEEN = 0.25  # a vote costs up to a millisecond, and training goes on while a drain waits for one
_MOST_STEPS_BETWEEN = 8  # in case the steps suddenly become much slower


class Vote(NamedTuple):
    drain: int = 0
    copy: int = 0
    save: int = 0


def steps_between(step_seconds: float) -> int:
    return min(int(_SECONDS_BETWEEN / max(step_seconds, 1e-6)), _MOST_STEPS_BETWEEN)


class Votes:
    """Each vote also settles how many steps go without one, so that all ranks skip the same ones."""

    def __init__(self) -> None:
        self._sums: Callable[[], list[int]] | None = None
        self._to_skip = 0
        self._is_early = False  # between quick steps, a vote is read one step later, so that no rank waits for it
        self._stepped_at = self._step_seconds = float("inf")

    def begin(self, group: ProcessGroup, drain: bool, copy: bool, save: bool) -> None:
        if self._sums is None and not self._to_skip:
            proposal = steps_between(self._step_seconds) if group.rank == 0 else 0
            self._sums = group.begin_sum(drain, copy, save, proposal)

    def wait(self) -> None:
        if self._sums:
            self._sums = self._sums().copy

    def result(self, may_skip: bool) -> Vote:
        """Call it once at the end of each step. Only ranks that something else keeps in step may skip votes."""
        now = time.monotonic()
        self._step_seconds, self._stepped_at = abs(now - self._stepped_at), now
        if self._sums and self._is_early:
            self._is_early = False
            return Vote()
        sums, self._sums = self._sums, None
        if sums is None:
            self._to_skip = max(0, self._to_skip - 1)
            return Vote()
        *votes, proposal = sums()
        self._is_early = may_skip and proposal >= 2
        self._to_skip = proposal * may_skip - 2 * self._is_early
        return Vote(*votes)
