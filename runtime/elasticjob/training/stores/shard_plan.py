"""Pure decisions about shards: who keeps a copy of whose, and which parts a rank needs from whom."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Place(NamedTuple):
    node: int
    pod: int
    layout: int  # ranks with the same one hold the same shards
    is_leaving: bool = False


class Box(NamedTuple):
    """A part of a tensor."""

    offsets: Sequence[int]
    sizes: Sequence[int]

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)

    def overlap(self, other: Box) -> Box:
        starts = list(map(max, self.offsets, other.offsets))
        ends = [min(a + m, b + n) for a, m, b, n in zip(self.offsets, self.sizes, other.offsets, other.sizes)]
        return Box(starts, [max(0, end - start) for start, end in zip(starts, ends)])

    def slices(self, within: Box) -> tuple[slice, ...]:
        return tuple(slice(at - base, at - base + n) for at, n, base in zip(self.offsets, self.sizes, within.offsets))


def _spread(candidates: dict[int, list[int]]) -> dict[int, int]:
    load: collections.Counter[int] = collections.Counter()
    holders = {}
    for rank, others in candidates.items():
        if others:
            holders[rank] = min(others, key=lambda other: (load[other], other < rank, other))
            load[holders[rank]] += 1
    return holders


def holders_of_copies(places: Sequence[Place]) -> dict[int, int]:
    """For each rank without a replica on another node, a rank there. On one node, another pod has to do."""
    is_spread = len({place.node for place in places}) > 1
    homes = [place.node if is_spread else place.pod for place in places]
    away = {rank: [other for other, at in enumerate(homes) if at != home] for rank, home in enumerate(homes)}
    layouts = [place.layout for place in places]
    return _spread({rank: others for rank, others in away.items() if all(layouts[o] != layouts[rank] for o in others)})


def holders_for_leavers(places: Sequence[Place]) -> dict[int, int]:
    """For each set of shards that only leaving ranks have, one of those ranks and a rank that stays."""
    staying = [rank for rank, place in enumerate(places) if not place.is_leaving]
    safe = {places[rank].layout for rank in staying}
    senders = {place.layout: rank for rank, place in enumerate(places) if place.layout not in safe}
    return _spread(dict.fromkeys(senders.values(), staying))


def sources(wanted: Box, held: Sequence[tuple[int, Box]], rank: int) -> Iterator[tuple[int, Box]]:
    """Indexes into `held`, each with the part to take from it. A rank prefers its own, and ranks spread their reads."""
    alike = collections.defaultdict(list)
    for index, (_, box) in enumerate(held):
        if box.overlap(wanted).elements:
            alike[tuple(box.offsets)].append(index)
    for indexes in alike.values():
        index = next((index for index in indexes if held[index][0] == rank), indexes[rank % len(indexes)])
        yield index, held[index][1].overlap(wanted)
