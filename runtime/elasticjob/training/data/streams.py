"""The cursor for a stream. Every rank reads the whole stream, and takes one batch in turn.

So all ranks are at the same place in it, and any one of them can tell a new round of any size where that is.
"""

from __future__ import annotations

import copy
import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from elasticjob.protocol.reasons import Reason
from elasticjob.training.data.cursor import Cursor, Position, Reader
from elasticjob.training.data.loaders import begun, report_global_batch
from elasticjob.training.state.tree import map_tensors
from elasticjob.upstream import datasets


def digest_of(batch: Any) -> int:
    return zlib.crc32(repr(map_tensors(batch, lambda key, tensor: tensor.flatten()[:4096].tolist())).encode())


class StreamCursor(Cursor):
    why_not_in_place = "its loop reads a stream"

    def __init__(self, loader: Iterable[Any], dataset: Any) -> None:
        super().__init__(loader)
        self._loader, self._dataset = loader, dataset
        self._batch, self._world_size = 0, 1
        self._each: int = getattr(loader, "batch_size", None) or 1
        self._state: Any = None
        self._has_ended = False
        # A DataLoader's workers have copies of the dataset, whose states cannot be reached.
        self._has_state = hasattr(dataset, "state_dict") and not getattr(loader, "num_workers", 0)
        self._is_whole = False  # known to be the same on every rank, even if a random map makes it look different
        if datasets.is_stream(dataset):
            self._has_state &= not datasets.has_shuffle_buffer(dataset)
            self._is_whole = datasets.undo_split_by_node(dataset)  # which ties the order to one world size

    def open(self, position: Position | None, reader: Reader) -> Iterator[Any]:
        self._world_size = reader.group.world_size
        self._batch = self._each * reader.group.world_size
        report_global_batch(position, self._batch, reader)
        if not (self._has_state or datasets.is_stream(self._dataset)):
            why = "is read by workers" if hasattr(self._dataset, "state_dict") else "has no state_dict"
            how = "so after a restart run.track reads it from its start, and needs the same order each time"
            reader.warn(Reason.DATA_NOT_RESUMABLE, f"{type(self._dataset).__name__} {why}, {how}")
        self._has_ended = False
        self._done, self._state = (self._batches_done(position, reader), position["state"]) if position else (0, None)
        if self._state is None:
            batches = begun(itertools.islice(self._loader, self._done, None))
        else:
            self._dataset.load_state_dict(copy.deepcopy(self._state))
            batches = begun(self._loader)
            if datasets.is_stream(self._dataset):
                datasets.forget_loaded_state(self._dataset)
        return self._in_turn(batches, reader)

    def _batches_done(self, position: Position, reader: Reader) -> int:
        """At the present batch size, which may follow the world size."""
        each = position.get("each", self._each)
        done, extra = divmod(position["done"] * each, self._each)
        self._has_ended = position.get("has_ended", False)
        if self._has_ended:
            return int(done + bool(extra))
        takes_turns = each != self._each and done and getattr(self._loader, "num_workers", 0) > 1
        if position["state"] is None and (extra or takes_turns):
            what = f"The stream's batches went from {each} to {self._each} samples, so a few are repeated or missed"
            reader.warn(Reason.DATA_NOT_RESUMABLE, f"{what}. Keep the loader's batch size the same")
        return int(done)

    def position(self) -> Position:
        counts = {"done": self._done, "each": self._each, "has_ended": self._has_ended}
        return {**counts, "state": self._state, "batch": self._batch}

    def taken(self) -> int:
        return self._done // (1 if self.why_fixed else self._world_size)

    def schedule(self, items_in_step: int) -> dict[str, int]:
        return {}

    def _in_turn(self, batches: Iterator[Any], reader: Reader) -> Iterator[Any]:
        rank, world_size = reader.group.rank, reader.group.world_size
        first = list(itertools.islice(batches, 1))
        if len({digest for (digest,) in reader.group.gather(digest_of(first))}) > 1 and not self._is_whole:
            rank, world_size, self._has_state, self.is_even = 0, 1, False, False
            fix = "Give every rank the whole stream, and run.track divides it"
            self.why_fixed = f"The ranks read different streams. {fix}"
        batches = itertools.chain(first, batches)
        while turn := list(itertools.islice(batches, world_size)):
            self._done, self._has_ended = self._done + len(turn), len(turn) < world_size
            self._state = copy.deepcopy(self._dataset.state_dict()) if self._has_state else None
            # In the last turn, a rank without a batch takes another's for no gradient, so that DDP does not wait.
            self.weight = world_size / len(turn) if rank < len(turn) else 0.0
            yield turn[rank % len(turn)]
