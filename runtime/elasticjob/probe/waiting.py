"""How much of its time a rank waits in collectives. The rank that the others wait for is the one that waits least.

It is measured by looking at the flight recorder's counters about ten times a second, so a step does nothing for it.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping

_LOOKS_KEPT, _LOOKS_NEEDED = 450, 280
_STEPS_NEEDED = 20
_STEPS_KEPT = 200
_LOOKS_BEFORE_CHECK = 10
_UNUSUAL = 1.5  # a step this much longer than the median holds something else, such as an evaluation or a save


class Waiting:
    def __init__(self, counters: Mapping[str, tuple[int, int]]) -> None:
        """`counters` are the collectives that each group has begun and finished. A broken group's never move again."""
        self.is_waiting = False
        self._idle = self._last = counters
        self._unchanged = 0
        self._durations: collections.deque[float] = collections.deque(maxlen=_STEPS_KEPT)
        self._looks = self._waits = 0
        self._steps: collections.deque[tuple[float, int, int]] = collections.deque(maxlen=_LOOKS_KEPT)

    def look(self, counters: Mapping[str, tuple[int, int]], is_unfinished: Callable[[], bool] = lambda: True) -> None:
        """The second counter is the number of the one that finished last. It stays behind if two have overlapped."""
        self._last, self._unchanged = counters, self._unchanged + 1 if counters == self._last else 0
        if self.is_waiting and self._unchanged == _LOOKS_BEFORE_CHECK and not is_unfinished():
            self._idle = counters
        self.is_waiting = any(
            begun > finished and self._idle.get(group) != (begun, finished)
            for group, (begun, finished) in counters.items()
        )
        if counters:
            self._looks, self._waits = self._looks + 1, self._waits + self.is_waiting

    def on_step(self, seconds: float) -> None:
        self._durations.append(seconds)
        if self._looks:
            self._steps.append((seconds, self._looks, self._waits))
            self._looks = self._waits = 0

    def step_seconds(self) -> float:
        durations = list(self._durations)
        return sum(durations) / len(durations) if durations else 0.0

    def share(self) -> float | None:
        if len(durations := sorted(self._durations)) < _STEPS_NEEDED:
            return None
        longest, looks, waits = _UNUSUAL * durations[len(durations) // 2], 0, 0
        for number, (seconds, step_looks, step_waits) in enumerate(reversed(list(self._steps))):
            if looks >= _LOOKS_KEPT and number >= _STEPS_NEEDED:
                break
            if seconds <= longest:
                looks, waits = looks + step_looks, waits + step_waits
        return round(waits / looks, 3) if looks >= _LOOKS_NEEDED else None
