"""The cursor for a wrapper around a loader or a range, such as a prefetcher or a progress bar."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader

from elasticjob.training.data.cursor import Cursor, Position, Reader


def wrapped_name(wrapper: object) -> str:
    """The attribute that holds what it goes through. Empty unless it has one such, and just as many items."""
    own = getattr(wrapper, "__dict__", {})
    names = [name for name, value in own.items() if isinstance(value, (DataLoader, range))]
    try:
        return names[0] if len(names) == 1 and isinstance(wrapper, Sized) and len(wrapper) == len(own[names[0]]) else ""
    except TypeError:  # a stream has no length
        return ""


class _Rest:
    """Takes the place of the loader inside the wrapper."""

    def __init__(self, whole: Any, items: Iterator[Any]) -> None:
        self._whole, self._items = whole, items

    def __iter__(self) -> Iterator[Any]:
        return self._items

    def __len__(self) -> int:
        return len(self._whole)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)


class WrapperCursor(Cursor):
    """The wrapper may read ahead, so the position of each item is kept until the wrapper gives that item out."""

    why_not_in_place = "its loop goes over a wrapper, which may have read ahead"

    def __init__(self, wrapper: Any, name: str, inner: Cursor) -> None:
        super().__init__(wrapper)
        self._wrapper, self._name, self._inner = wrapper, name, inner
        self._ahead: collections.deque[tuple[Position, float]] = collections.deque()

    def starts_after(self, position: Position) -> bool:
        return self._inner.starts_after(position)

    def follow(self, epoch: int) -> None:
        self._inner.follow(epoch)

    def taken(self) -> int:
        return self._done

    def schedule(self, items_in_step: int) -> dict[str, int]:
        return self._inner.schedule(items_in_step)

    def position(self) -> Position:
        return self._position

    def open(self, position: Position | None, reader: Reader) -> Iterator[Any]:
        inner = self._inner
        items = inner.open(position, reader)
        self._position, self._done = inner.position(), inner.taken()
        self.is_even, self.why_fixed = inner.is_even, inner.why_fixed
        items = self._read(items)
        if position:  # a prefetcher may fail on a loader that has nothing left
            if not (first := list(itertools.islice(items, 1))):
                return iter(())
            items = itertools.chain(first, items)
        return self._given_out(_Rest(vars(self._wrapper)[self._name], items))

    def _read(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            self._ahead.append((copy.copy(self._inner.position()), self._inner.weight))
            yield item

    def _given_out(self, rest: _Rest) -> Iterator[Any]:
        own = vars(self._wrapper)
        whole, own[self._name] = own[self._name], rest
        try:
            for item in self._wrapper:
                if not self._ahead:
                    kind = type(self._wrapper).__name__
                    raise RuntimeError(f"this {kind} does not give one item for each of its loader's: track the loader")
                self._position, self.weight = self._ahead.popleft()
                yield item
        finally:
            own[self._name] = whole
