"""Which samples each rank takes. A step's global batch depends on the position alone, never on the world size."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from typing import NamedTuple

import torch


class Position(NamedTuple):
    epoch: int = 0
    offset: int = 0  # samples of that epoch that have been used


class Share(NamedTuple):
    """One rank's part of a global batch, in one pass."""

    start: int
    stop: int
    weight: float  # its fraction of the global batch; 0 for a filler, which only keeps the ranks in step


def divide(samples: int, rank: int, world_size: int, passes: int) -> list[Share]:
    """Sizes differ by one at most. Fillers come first, and have two samples since batch norm refuses one."""

    def bounds(total: int, part: int, parts: int) -> tuple[int, int]:
        return total * part // parts, total * (part + 1) // parts

    first, last = bounds(samples, rank, world_size)
    spans = [bounds(last - first, part, passes) for part in range(passes)]
    real = [Share(first + start, first + stop, (stop - start) / samples) for start, stop in spans if stop > start]
    return [Share(0, min(2, samples), 0.0)] * (passes - len(real)) + real


class Sampler:
    """A `batch_sampler` for a DataLoader. It yields this rank's micro-batches, up to the end of the epoch."""

    def __init__(
        self,
        data: Sized | int,
        global_batch: int,
        micro_batch: int | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        """`micro_batch` is the most that one rank takes in one pass. By default, that is its whole share."""
        if not isinstance(data, (int, Sized)):
            raise TypeError(f"the data must have a length, and {type(data).__name__} has none")
        self._size = data if isinstance(data, int) else len(data)
        self.global_batch, self._micro_batch = global_batch, global_batch if micro_batch is None else micro_batch
        for name, value in (("global_batch", self.global_batch), ("micro_batch", self._micro_batch)):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a whole number above 0, not {value!r}")
        self._used = self._size - self._size % global_batch if drop_last else self._size
        if self._used < 1:
            raise ValueError(f"the data has {self._size} samples, which is too few for one batch")
        self._shuffle, self._seed, self.has_micro_batch = shuffle, seed, micro_batch is not None
        self.next_epoch = 0  # of a loop over run.track
        self.seek(Position(), 0, 1)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self._used // self.global_batch)

    @property
    def passes(self) -> int:
        """Forward and backward passes in each step, the same on every rank."""
        largest_share = -(-min(self.global_batch, self._used) // self._world_size)
        return -(-largest_share // self._micro_batch)

    def seek(self, position: Position, rank: int, world_size: int) -> None:
        """Applies to the iterators that are made from now on."""
        self._position, self._rank, self._world_size = position, rank, world_size

    def position_of(self, step: int) -> Position:
        epoch, steps = divmod(step, self.steps_per_epoch)
        return Position(epoch, steps * self.global_batch)

    def within_the_data(self, position: Position) -> Position:
        return position if position.offset < self._used else Position(position.epoch + 1, 0)

    def after(self, position: Position) -> Position:
        return self.within_the_data(Position(position.epoch, position.offset + self.global_batch))

    def shares(self, position: Position) -> list[Share]:
        samples = min(self.global_batch, self._used - position.offset)
        return divide(samples, self._rank, self._world_size, self.passes)

    def __len__(self) -> int:
        return self.steps_per_epoch * self.passes

    def __iter__(self) -> Iterator[list[int]]:
        epoch, start = self._position
        generator = torch.Generator().manual_seed((self._seed * 1_000_003 + epoch) % 2**63)
        order = torch.randperm(self._size, generator=generator) if self._shuffle else torch.arange(self._size)
        return (
            order[offset + share.start : offset + share.stop].tolist()
            for offset in range(start, self._used, self.global_batch)
            for share in self.shares(Position(epoch, offset))
        )
