"""Cursors for DataLoaders. They skip what is done without loading it."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler

from elasticjob.protocol.reasons import Reason
from elasticjob.training.data import sampler as samplers
from elasticjob.training.data.cursor import Cursor, Position, Reader
from elasticjob.upstream import accelerate, pytorch

_END = object()


def share_size(samples: int, world_size: int, drop_last: bool) -> int:
    return samples // world_size if drop_last else -(-samples // world_size)


def undivided_order(sampler: Any) -> list[int]:
    """Of a DistributedSampler's present epoch, before the ranks take their shares."""
    whole, size = copy.copy(sampler), len(sampler.dataset)
    vars(whole).update(rank=0, num_replicas=1, num_samples=size, total_size=size)
    return list(whole)


def share_of_rest(order: Sequence[int], done: int, rank: int, world_size: int, drop_last: bool) -> list[int]:
    """Divides the samples that are left, and fills up with the epoch's first, as a DistributedSampler does."""
    rest = order[done:]
    each = share_size(len(rest), world_size, drop_last)
    return list(itertools.islice(itertools.chain(rest, itertools.cycle(order)), rank, each * world_size, world_size))


def begun(items: Iterable[Any]) -> Iterator[Any]:
    """Takes the first item at once, because a sampler draws its random numbers only then."""
    rest = iter(items)
    first = next(rest, _END)
    return itertools.chain([] if first is _END else [first], rest)


def report_global_batch(position: Position | None, samples: int, reader: Reader) -> None:
    if position and position["batch"] != samples:
        change = f"from {position['batch']} to {samples} samples, because each rank keeps its own batch size"
        reader.warn(Reason.GLOBAL_BATCH_CHANGED, f"The global batch went {change}")


class LoaderCursor(Cursor):
    """For a sampler of any kind. An epoch's order follows from the generators as they were when it began."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._loader = loader
        self._first_states: list[torch.Tensor] = []
        self._batch = self._world_size = 0
        self._drew_seed = True  # between those states and the order, for the loader's workers

    def open(self, position: Position | None, reader: Reader) -> Iterator[Any]:
        self._world_size = reader.group.world_size
        self._batch = self._global_batch()
        report_global_batch(position, self._batch, reader)
        self._check(reader)
        self._done = position["done"] if position else 0
        self._drew_seed = pytorch.draws_worker_seed(self._loader)
        if position and self._done:
            self._drew_seed = position.get("drew_seed", True)
        self._set_generators(position["generators"] if position else [], reader)
        self._first_states = [generator.get_state() for generator in self._generators()]
        return self._counted(self._rest(reader) if self._done else self._loader)

    def position(self) -> Position:
        return {
            "done": self._done,
            "generators": self._first_states,
            "batch": self._batch,
            "drew_seed": self._drew_seed,
        }

    def _check(self, reader: Reader) -> None:
        kind = type(self._loader.sampler if self._loader.batch_size else self._loader.batch_sampler).__name__
        fix = "Use a DistributedSampler or an elasticjob.Sampler"
        self.is_even, self.why_fixed = False, f"run.track cannot tell how {kind} divides the data. {fix}"

    def _global_batch(self) -> int:
        return int(self._loader.batch_size or 0) * self._world_size

    def _generators(self) -> list[torch.Generator]:
        owners = self._loader, self._loader.sampler
        found = [getattr(owner, name, None) for owner in owners for name in ("generator", "synchronized_generator")]
        return [torch.default_generator, *dict.fromkeys(filter(None, found))]

    def _set_generators(self, states: list[torch.Tensor], reader: Reader) -> None:
        if reader.is_exact:
            for generator, state in zip(self._generators(), states):
                generator.set_state(state.clone())

    def _rest(self, reader: Reader) -> Iterable[Any]:
        return begun(pytorch.with_batches(self._loader, self._skipping(self._loader.batch_sampler, self._done)))

    def _skipping(self, batches: Any, done: int) -> _Skipping:
        def undo_seed() -> None:
            for generator, state in zip(self._generators(), [] if self._drew_seed else self._first_states):
                generator.set_state(state.clone())

        return _Skipping(batches, done, undo_seed)


class _Skipping:
    def __init__(self, batches: Any, done: int, before_order: Callable[[], None]) -> None:
        self._batches, self._done, self._before_order = batches, done, before_order

    def __iter__(self) -> Iterator[Any]:
        self._before_order()
        yield from itertools.islice(self._batches, self._done, None)

    def __len__(self) -> int:
        return max(0, len(self._batches) - self._done)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)


class DistributedCursor(LoaderCursor):
    """For a DistributedSampler. It counts the samples of all ranks, and divides the rest of the epoch anew."""

    def _check(self, reader: Reader) -> None:
        pass

    def _global_batch(self) -> int:
        return int(self._loader.batch_size * self._loader.sampler.num_replicas)

    def taken(self) -> int:
        loader, sampler = self._loader, self._loader.sampler
        left = share_size(max(0, len(sampler.dataset) - self._done), sampler.num_replicas, sampler.drop_last)
        return len(loader) - len(BatchSampler(range(left), loader.batch_size, loader.drop_last)) if self._done else 0

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._done += self._batch
            yield item

    def _rest(self, reader: Reader) -> Iterable[Any]:
        loader, sampler = self._loader, self._loader.sampler
        own = share_of_rest(undivided_order(sampler), self._done, sampler.rank, sampler.num_replicas, sampler.drop_last)
        return begun(pytorch.with_batches(loader, BatchSampler(own, loader.batch_size, loader.drop_last)))


class AccelerateCursor(LoaderCursor):
    """For a loader that accelerate has prepared. It counts samples, since the batch size may follow the world size."""

    why_not_in_place = "accelerate keeps its rank"

    def open(self, position: Position | None, reader: Reader) -> Iterator[Any]:
        if position:
            self._loader.iteration = position["epoch"]
        if position and not position.get("counts_samples"):  # a stored one may count batches
            position = {**position, "done": position["done"] * accelerate.batch_size_of(self._loader)}
        self._epoch = self._loader.iteration
        return super().open(position, reader)

    def follow(self, epoch: int) -> None:
        self._loader.iteration = epoch + 1

    def position(self) -> Position:
        return {**super().position(), "epoch": self._epoch, "counts_samples": True}

    def _check(self, reader: Reader) -> None:
        pass

    def _global_batch(self) -> int:
        return int(self._loader.total_batch_size)

    def _generators(self) -> list[torch.Generator]:
        own = getattr(accelerate.sampler_of(self._loader), "generator", None)
        return [torch.default_generator, *([own] if isinstance(own, torch.Generator) else [])]

    def _set_generators(self, states: list[torch.Tensor], reader: Reader) -> None:
        """All ranks share the sampler's own generator. accelerate gives it one only if there are several ranks."""
        super()._set_generators(states[:1], reader)
        sampler = accelerate.sampler_of(self._loader)
        if states[1:] and getattr(sampler, "generator", True) is None:
            sampler.generator = torch.Generator()
        after_seed = self._drew_seed and self._loader.generator is None
        for own in self._generators()[1:] if states else []:
            own.set_state(states[1].clone() if states[1:] else pytorch.own_state(sampler, states[0], after_seed))
        accelerate.synchronize_generators(self._loader)  # so that any rank's position holds the order

    def taken(self) -> int:
        return self._done // accelerate.samples_per_turn(self._loader)

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        each = accelerate.samples_per_turn(self._loader)
        for item in items:
            self._done += each
            yield item

    def _rest(self, reader: Reader) -> Iterable[Any]:
        with accelerate.skipping(self._loader, self._done, self._skipping):
            return begun(self._loader)


class OwnSamplerCursor(Cursor):
    """For an elasticjob.Sampler, whose global batches are the same at every world size."""

    def __init__(self, loader: Iterable[Any], sampler: samplers.Sampler) -> None:
        self._loader, self._sampler = loader, sampler
        self._epoch = self._offset = 0

    def open(self, position: Position | None, reader: Reader) -> Iterator[Any]:
        sampler, group = self._sampler, reader.group
        self._epoch, self._offset = (position["epoch"], position["offset"]) if position else (sampler.next_epoch, 0)
        sampler.next_epoch = self._epoch + 1
        sampler.seek(samplers.Position(self._epoch, self._offset), group.rank, group.world_size)
        return self._weighted(iter(self._loader), group.world_size)

    def follow(self, epoch: int) -> None:
        self._sampler.next_epoch = epoch + 1

    def position(self) -> Position:
        return {"epoch": self._epoch, "offset": self._offset}

    def taken(self) -> int:
        return self._offset // self._sampler.global_batch * self._sampler.passes

    def schedule(self, items_in_step: int) -> dict[str, int]:
        sampler = self._sampler
        samples = sampler.global_batch * items_in_step // sampler.passes if sampler.has_micro_batch else 0
        return {"epoch_length": sampler.steps_per_epoch, "step_samples": samples}

    def _weighted(self, batches: Iterator[Any], world_size: int) -> Iterator[Any]:
        sampler, shares = self._sampler, list[samplers.Share]()
        for batch in batches:
            shares = shares or sampler.shares(samplers.Position(self._epoch, self._offset))
            self.weight = shares.pop(0).weight * world_size * sampler.passes  # undoes an even average
            if not shares:
                self._offset += sampler.global_batch
            yield batch
