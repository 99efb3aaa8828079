"""The loaders that a framework gets. At any size they have the length and the steps of the starting size."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from elasticjob.training.data import sources
from elasticjob.training.data.dealing import Piece, passes_of
from elasticjob.training.data.order import Order
from elasticjob.training.data.sources import Source


class Pass(NamedTuple):
    piece: Piece
    batch: Any


class _Batches:
    """Takes the place of a batch sampler. A framework still reaches the script's own, as to set its epoch."""

    def __init__(self, own: Any, batches: Callable[[], Iterator[Any]]) -> None:
        self._own, self._batches = own, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def __len__(self) -> int:
        return len(self._own)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._own, name)


class StandIn:
    """In all but its items and its length, it is the script's own loader."""

    def __init__(self, loader: Any, source: Source, items: Callable[[], Iterator[Any]]) -> None:
        self.loader, self.source, self._items = loader, source, items

    def __iter__(self) -> Iterator[Any]:
        return self._items()

    def __len__(self) -> int:
        if self.source.length is None:
            raise TypeError("a stream has no length")
        return self.source.length

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)


def undealt(loader: Any, order: Order, is_framework: Callable[[], bool]) -> Any:
    """The script's own batches. `is_framework` says who asks for them: a callback may look at some too."""
    source = order.source

    def batches() -> Iterator[Any]:
        return (batch for (batch,) in order.turns()) if is_framework() else iter(source.own)

    if source.is_stream:
        return StandIn(loader, source, batches)
    return sources.with_batches(loader, _Batches(source.own, batches))


class Deal(NamedTuple):
    rank: int
    world_size: int
    turns: int = 1  # that are dealt together. They belong to one step
    parts: int = 1
    smallest: int = 1  # samples in a part


class _Step(NamedTuple):
    turns: int
    pieces: list[Piece]
    last_batch: Any


class DealtLoader(StandIn):
    """It yields an item for each turn. With the last turn of a deal, `passes` gets all of this rank's work in it.

    A rank's first piece comes last. So below the starting size, a framework's hooks see what that rank saw there.
    """

    def __init__(
        self, loader: Any, source: Source, turns: sources.Turns, deal: Deal, is_framework: Callable[[], bool]
    ) -> None:
        super().__init__(loader, source, lambda: self._begin() if is_framework() else iter(loader))
        self.passes: list[Pass] = []
        self.last_batch: Any = None  # of the deal, and so the same on every rank
        self.turns, self.deal = turns, deal
        self._steps: collections.deque[_Step] = collections.deque()
        if not source.is_stream:
            self.loader = sources.with_batches(loader, _Batches(source.own, self._samples))

    def _samples(self) -> Iterator[Any]:
        return self._dealt(self.turns())

    def _dealt(self, turns: Iterator[list[Any]]) -> Iterator[Any]:
        deal = self.deal
        while step := list(itertools.islice(turns, deal.turns)):
            passes = passes_of(step, deal.world_size, deal.parts, deal.smallest, self.source.is_even)
            pieces = [each[deal.rank] for each in reversed(passes)]
            self._steps.append(_Step(len(step), pieces, step[-1][-1]))
            yield from (piece.samples for piece in pieces)

    def _begin(self) -> Iterator[Any]:
        self._steps.clear()
        if self.source.is_stream:
            return self._by_turn(self._samples())
        if "worker_init_fn" in vars(self):  # Lightning's
            self.loader.worker_init_fn = self.worker_init_fn
        return self._by_turn(iter(self.loader))

    def _by_turn(self, batches: Iterable[Any]) -> Iterator[Any]:
        for first in batches:
            step = self._steps.popleft()
            loaded = [first, *itertools.islice(batches, len(step.pieces) - 1)]
            self.passes, self.last_batch = [], step.last_batch
            for _ in range(step.turns - 1):
                yield copy.deepcopy(loaded[-1])  # a hook may change it
            self.passes = list(map(Pass, step.pieces, loaded))
            yield loaded[-1]
