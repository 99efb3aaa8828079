"""How many finished steps a round does again."""

from __future__ import annotations

from collections.abc import Iterable

from elasticjob.protocol.messages import Steps


def furthest(counts: Iterable[Steps]) -> Steps | None:
    rows = [(steps.first, steps.last, steps.saved) for steps in counts]
    return Steps(*map(max, zip(*rows))) if rows else None


def steps_redone(before: Steps, first: int, has_saved: bool) -> int | None:
    """`first` is the number of the new round's first step. Without numbers, it is taken to follow the last save."""
    if before.first and first > 1:
        return max(0, before.last - first + 1)
    if before.saved:
        return before.last - before.saved
    if before.first and first:  # both are numbered, so the new round has started over
        return before.last
    return before.last - max(before.first, 1) + 1 if before.first or has_saved else None


class RedoneSteps:
    def __init__(self) -> None:
        self._before: Steps | None = None
        self._has_saved = False

    def on_round_end(self, reached: Steps | None, is_final: bool) -> None:
        """A round that took no step changes nothing. If every member was lost, nobody knows how far it got."""
        if reached:
            self._before = reached if is_final else None
            self._has_saved |= bool(reached.saved)

    def of(self, steps: Steps) -> int | None:
        return steps_redone(self._before, steps.first, self._has_saved) if self._before else None
