"""A cursor goes through what a tracked loop iterates, and can return to a position in it at any world size."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

from elasticjob.protocol.reasons import Reason
from elasticjob.training.group.process_group import ProcessGroup

Position = dict[str, Any]


class Reader(NamedTuple):
    group: ProcessGroup
    warn_once: Callable[[Reason, str], None]
    is_exact: bool  # whether this rank draws the same random numbers as the one that a saved position is from

    def warn(self, reason: Reason, message: str) -> None:
        if self.group.rank == 0:
            self.warn_once(reason, message)


def is_same_item(one: Position, other: Position) -> bool:
    return all(one.get(name) == other.get(name) for name in ("done", "next", "epoch", "offset"))


class Cursor:
    """This one counts items, and reads past those that are done."""

    why_not_in_place = ""
    why_fixed = ""  # why another world size could not go on from its position, and the fix
    is_even = True  # every rank has equally many items
    weight = 1.0  # for the gradients of the current item, so that every sample counts the same

    def __init__(self, items: Iterable[Any]) -> None:
        self._items, self._done = items, 0

    def starts_after(self, position: Position) -> bool:
        """Whether the script has itself resumed from a later point."""
        return False

    def open(self, position: Position | None, reader: Reader) -> Iterator[Any]:
        self._done = position["done"] if position else 0
        return self._counted(itertools.islice(self._items, self._done, None))

    def taken(self) -> int:
        """The items before its position, as this rank would have counted them from the start."""
        return self._done

    def schedule(self, items_in_step: int) -> dict[str, int]:
        """What of the loop may depend on the world size."""
        return {"epoch_length": len(self._items)} if isinstance(self._items, Sized) else {}

    def follow(self, epoch: int) -> None:
        """For a loader that counts its own epochs: the next one is to follow this one."""

    def position(self) -> Position:
        """After the last item that was taken."""
        return {"done": self._done}

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._done += 1
            yield item


class RangeCursor(Cursor):
    """Its position is a value, because a script that loads its own checkpoint begins its range there."""

    def __init__(self, numbers: range) -> None:
        self._range, self._next = numbers, numbers.start

    def taken(self) -> int:
        return max(0, (self._next - self._range.start) // self._range.step)

    def schedule(self, items_in_step: int) -> dict[str, int]:
        return {}

    def starts_after(self, position: Position) -> bool:
        return bool((self._range.start - position.get("next", self._range.start)) * self._range.step > 0)

    def open(self, position: Position | None, reader: Reader) -> Iterator[int]:
        self._next = position["next"] if position else self._range.start
        return self._numbers(range(self._next, self._range.stop, self._range.step))

    def position(self) -> Position:
        return {"next": self._next}

    def _numbers(self, rest: range) -> Iterator[int]:
        for number in rest:
            self._next = number + rest.step
            yield number


class OpaqueCursor(Cursor):
    """For a generator or a wrapper, of which nothing is known."""

    why_not_in_place = "its loop goes over something that can be read only once"
    is_even = False

    def __init__(self, items: Iterable[Any], why: str = "") -> None:
        super().__init__(items)
        fix = why or "Put run.track directly around the range or the DataLoader"
        self.why_fixed = f"run.track cannot look inside this {type(items).__name__}. {fix}"
