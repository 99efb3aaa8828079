"""Decides whether a job is silent for much longer than its own habit."""

from __future__ import annotations

import math
from collections.abc import Sequence

from elasticjob.protocol.summaries import RankSummary

_TIMES_THE_HABIT = 5
_ALL_WAIT_SECONDS, _SOME_WAIT_SECONDS, _NONE_WAITS_SECONDS = 30.0, 60.0, 300.0
_STEPS_OF_A_HABIT, _SECONDS_OF_A_HABIT = 5, 60.0
_START_SECONDS = 600.0
_LONGEST_WAIT_SECONDS = 1200.0  # for a rank that is busy. gloo's own timeout is half an hour


def seconds_without_work(ranks: Sequence[RankSummary]) -> float:
    """For hangTimeoutSeconds. While a rank waits in a collective, it means nothing that another one prints."""
    return min(rank.seconds_without_work for rank in ranks) if any(rank.is_waiting for rank in ranks) else 0.0


def all_wait(ranks: Sequence[RankSummary]) -> float:
    """For how long, if that is long enough to look at their stacks. Otherwise 0."""
    seconds = min(rank.seconds_without_work for rank in ranks)
    return seconds if seconds >= _ALL_WAIT_SECONDS and all(rank.is_waiting for rank in ranks) else 0.0


class Stalls:
    """The habit is the longest silence that the job has come out of. It lasts from round to round."""

    def __init__(self) -> None:
        self._habit = self._wait_habit = 0.0
        self.begin_round()

    def begin_round(self) -> None:
        self._silence = self._wait = 0.0
        self._working_since = math.inf
        self._has_habit = False

    def check(self, ranks: Sequence[RankSummary], now: float) -> float:
        """Returns the length of the stall, or 0."""
        waits = [rank.seconds_without_work for rank in ranks if rank.is_waiting]
        silence = min(rank.seconds_without_cpu if waits else rank.seconds_without_output for rank in ranks)
        wait, steps = max(waits, default=0.0), max(rank.taken for rank in ranks)
        self._habit = max(self._habit, self._silence if silence < self._silence else 0.0)
        self._wait_habit = max(self._wait_habit, self._wait if wait < self._wait else 0.0)
        is_starting = all(rank.is_starting for rank in ranks)
        self._silence, self._wait = (0.0, 0.0) if is_starting else (silence, wait)  # a slow start is no habit
        self._working_since = math.inf if is_starting else min(self._working_since, now)
        has_worked_long = now - silence >= self._working_since + _SECONDS_OF_A_HABIT
        self._has_habit |= steps >= _STEPS_OF_A_HABIT or has_worked_long
        least = _ALL_WAIT_SECONDS if len(waits) == len(ranks) else _SOME_WAIT_SECONDS if waits else _NONE_WAITS_SECONDS
        if silence >= max(least if self._has_habit else _START_SECONDS, _TIMES_THE_HABIT * self._habit):
            return silence
        if is_starting:  # a download or a compilation may take any time
            return 0.0
        return wait if wait >= max(_LONGEST_WAIT_SECONDS, _TIMES_THE_HABIT * self._wait_habit) else 0.0
