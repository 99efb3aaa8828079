"""How the micro-batches of the starting size are dealt to another number of ranks. Nothing here does I/O.

A turn is one micro-batch on each of the starting ranks. A pass is one forward and backward pass on each present rank.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple


class Layout(NamedTuple):
    """What makes a step under plain torchrun."""

    ranks: int
    batch: int  # on each rank, in each turn. 0 if that varies
    accumulation: int

    @property
    def global_batch(self) -> int:
        return self.ranks * self.batch * self.accumulation


class Piece(NamedTuple):
    """What one rank does in one pass."""

    samples: Any  # indices, or a stream's loaded batch
    turn: int  # within its step
    rank: int  # the starting rank whose micro-batch it is from
    weight: float  # its fraction of that micro-batch; 0 for a filler, which only keeps the ranks in step


def largest_divisor(number: int, most: int) -> int:
    return next(divisor for divisor in range(min(number, most), 0, -1) if not number % divisor)


def choose_layout(own: Layout, saved: Layout | None, global_batch: int | None, first_ranks: int | None) -> Layout:
    """`own` is what the script has set in this round. The last two are what the user has asked for, if anything."""
    if global_batch and own.batch:
        if saved and saved.global_batch == global_batch and saved.batch <= own.batch and saved.ranks != own.ranks:
            return saved
        batch = largest_divisor(global_batch, own.batch)
        accumulation = 1 if global_batch // batch % own.accumulation else own.accumulation
        return Layout(global_batch // batch // accumulation, batch, accumulation)
    if saved is None:
        return own._replace(ranks=first_ranks or own.ranks)
    # Some scripts divide a global batch by the world size. Any other new value is the user's own change.
    rounding = own.ranks * (own.accumulation if own.batch != saved.batch else own.batch)
    follows_size = own.ranks != saved.ranks and abs(own.global_batch - saved.global_batch) < rounding
    return saved if follows_size else own._replace(ranks=saved.ranks)


def most_parts(batch: int, smallest: int) -> int:
    """Into how many equal parts a micro-batch can be split."""
    return largest_divisor(batch, batch // smallest) if batch >= smallest else 1


def parts_for(micro_batches: int, batch: int, most: int, world_size: int) -> int:
    """The fewest equal parts of each micro-batch that give every rank some work, or else the most that there can be."""
    enough = (parts for parts in range(1, most) if not batch % parts and parts * micro_batches >= world_size)
    return next(enough, most)


def _split(samples: Any, turn: int, rank: int, parts: int, smallest: int) -> list[Piece]:
    if parts == 1:
        return [Piece(samples, turn, rank, 1.0)]
    count = largest_divisor(len(samples), max(1, min(parts, len(samples) // smallest)))
    size = len(samples) // count
    return [Piece(samples[start : start + size], turn, rank, 1 / count) for start in range(0, len(samples), size)]


def passes_of(
    turns: Sequence[Sequence[Any]], world_size: int, parts: int = 1, smallest: int = 1, is_even: bool = True
) -> list[list[Piece]]:
    """Each pass has a piece for every rank. With `is_even` those have one size, since trainers gather per sample."""
    pieces = [
        piece
        for number, turn in enumerate(turns)
        for rank, samples in enumerate(turn)
        for piece in _split(samples, number, rank, parts, smallest)
    ]
    passes = []
    for _, group in itertools.groupby(pieces, lambda piece: len(piece.samples) if is_even else 0):
        alike = list(group)
        for start in range(0, len(alike), world_size):
            real = alike[start : start + world_size]
            fillers = (real[rank % len(real)]._replace(weight=0.0) for rank in range(len(real), world_size))
            passes.append([*real, *fillers])
    return passes
