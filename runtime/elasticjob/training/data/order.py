"""The script's own order of an epoch. It is noted as it is drawn, and drawn again and checked after a resume."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from elasticjob.training.data.sampler_state import SamplerState
from elasticjob.training.data.sources import Source
from elasticjob.training.data.streams import digest_of
from elasticjob.training.group.process_group import ProcessGroup

Record = dict[str, Any]
_MOST_STATES = 64  # of ranks that each draw an order of their own


class Order:
    def __init__(self, source: Source, ranks: int, group: ProcessGroup, is_dealt: bool) -> None:
        """`ranks` is the starting size. Unless `is_dealt`, a turn holds only this rank's own batch."""
        self.source, self.is_dealt = source, is_dealt
        self.is_closed = False  # until it is known where a resumed training goes on
        self.skipped = 0  # turns, by the next iterator
        self._group, self._ranks = group, ranks if is_dealt else group.world_size
        self._sampler = SamplerState(source.sampler)
        self._states: list[str] = []  # one, or one for each starting rank
        self._heads: list[int] = []  # the digest of each starting rank's first batch
        self._rank, self._digests = 0 if is_dealt else group.rank, list[int]()  # running, of that rank's batches
        self._rest: Iterator[list[Any]] | None = None

    def digest(self, batch: Any) -> int:
        if self.source.is_stream:
            return digest_of(dict(batch) if isinstance(batch, Mapping) else batch)
        return zlib.crc32(repr(batch).encode())

    def record(self, done: int) -> Record:
        """For a mark after so many turns of the present epoch."""
        digest = self._digests[done - 1] if 0 < done <= len(self._digests) else None
        known = {"states": self._states, "heads": self._heads, "length": self.source.length}
        return {**known, "rank": self._rank, "digest": digest} if done else {}

    def turns(self) -> Iterator[list[Any]]:
        """The rest of a resumed epoch, or else a new one. Call it on every rank."""
        if self.is_closed:
            return iter(())
        if self.source.is_eager and self._rest is None:
            return self._begin()
        return self._lazily()

    def _lazily(self) -> Iterator[list[Any]]:
        """A DataLoader with workers makes two iterators, and uses only the second."""
        rest, self._rest, self.skipped = self._rest, None, 0
        yield from self._begin() if rest is None else rest

    def _draw(self) -> Iterator[list[Any]]:
        if self.is_dealt and self.source.turns:
            return self.source.turns()
        return ([batch] for batch in self.source.own)

    def _begin(self) -> Iterator[list[Any]]:
        group, states = self._group, list[str]()
        with self._sampler.noting(states):
            turns = self._draw()
            first = self._drawn(turns, 1)
        heads = [self.digest(batch) for turn in first[:1] for batch in turn]
        rows = group.gather(zlib.crc32(states[0].encode()), *heads[:1] or [0])
        differ = len({state for state, _ in rows}) > 1 and not self.source.is_stream
        if differ and (self.is_dealt or group.world_size <= _MOST_STATES):
            states = [each.decode() for each in group.gather_bytes(states[0].encode())]
        if differ and self.is_dealt:  # the ranks' random numbers have parted, and all must deal one order
            with self._sampler.replaying((states := states[:1])[0]):
                turns = self._draw()
                first = self._drawn(turns, 1)
            heads = [self.digest(batch) for turn in first[:1] for batch in turn]
        self._states, self._heads = states, heads if self.is_dealt else [head for _, head in rows]
        self._digests = []
        return self._noted(itertools.chain(first, turns))

    def _drawn(self, turns: Iterator[list[Any]], count: int) -> list[list[Any]]:
        """Ranks that deal must get the same order, whatever else draws on the global generators meanwhile."""
        first = list(itertools.islice(turns, count))
        return (
            first + list(turns) if self.is_dealt and not self.source.is_stream and self._sampler.has_drawn() else first
        )

    def _noted(self, turns: Iterator[list[Any]]) -> Iterator[list[Any]]:
        for turn in turns:
            if not self.source.is_stream:
                batch = turn[self._rank if self.is_dealt else 0]
                self._digests.append(zlib.crc32(repr(batch).encode(), self._digests[-1] if self._digests else 0))
            yield turn

    def resume(self, record: Record, done: int, is_over: bool) -> bool:
        """Goes to that place in the record's epoch. Returns False if the batches differ from those of the record."""
        self.is_closed, self.skipped = False, 0 if is_over else done
        if not done:
            return True
        is_comparable = len(record.get("heads", ())) == self._ranks
        self._states, self._digests = record.get("states", []), []
        self._rank = record["rank"] if self.is_dealt and is_comparable else self._rank
        heads: list[int] = []

        def skip(turns: Iterator[list[Any]]) -> Iterator[list[Any]]:
            turns = self._noted(turns)
            for number, turn in enumerate(itertools.islice(turns, done)):
                heads.extend(map(self.digest, turn if number == 0 else ()))
            if done == self.source.length:
                next(turns, None)  # a sampler may count its epochs at their end
            return turns

        rest = self._replay(skip)
        self._rest = None if is_over else rest
        if not is_comparable:
            self._heads = []
            return True
        self._heads = record["heads"]
        is_same = heads == (self._heads if self.is_dealt else [self._heads[self._group.rank]])
        if self._rank == record["rank"] and record["digest"] is not None:
            is_same &= self._digests[done - 1 : done] == [record["digest"]]
        return is_same and record["length"] == self.source.length

    def _replay(self, skip: Callable[[Iterator[list[Any]]], Iterator[list[Any]]]) -> Iterator[list[Any]]:
        states, sampler = self._states, self._sampler
        if not states:
            return skip(self._draw())
        if self.is_dealt and len(states) == self._ranks > 1:
            columns = []
            for rank in reversed(range(self._ranks)):  # so that the samplers are left as those of rank 0
                with sampler.replaying(states[rank]):
                    columns.append([turn[rank] for turn in self._draw()])
            return skip(map(list, zip(*reversed(columns))))
        with sampler.replaying(
            states[self._group.rank if len(states) == self._group.world_size and not self.is_dealt else 0]
        ):
            turns = self._draw()
            return skip(itertools.chain(self._drawn(turns, 1), turns))
