"""The private names and patches of accelerate.

`accelerate launch` uses torch's launcher only for several GPUs. Otherwise each pod would train alone.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from elasticjob.upstream import pytorch, torchrun
from elasticjob.upstream.patches import around_calls
from elasticjob.upstream.support import Library

LIBRARY = Library("accelerate", "1.16", "1.16")
_NAMES = ["prepare_simple_launcher_cmd_env", "simple_launcher"]


def install_hook(launch_module: Any) -> None:
    def launch_in_job(arguments: object) -> None:
        command, environment = launch_module.prepare_simple_launcher_cmd_env(arguments)
        os.environ.update(environment)
        if not getattr(torch, "accelerator", torch.cuda).is_available():
            os.environ["ACCELERATE_USE_CPU"] = "true"  # without it, Accelerator() forms no group on CPUs
        torchrun.launch_program(command)

    # Under another launcher, the script uses `accelerate launch` only to pass settings, so we leave it alone.
    is_launcher = "TORCHELASTIC_RUN_ID" not in os.environ
    if is_launcher and LIBRARY.allows("joining the job from a plain `accelerate launch`", _NAMES, launch_module):
        launch_module.simple_launcher = launch_in_job


def unwrap_optimizer(item: Any) -> Any:
    """Its wrapper runs no hooks of its own."""
    return item.optimizer if any(kind.__name__ == "AcceleratedOptimizer" for kind in type(item).__mro__) else item


def is_loader(loader: object) -> bool:
    return hasattr(loader, "base_dataloader")


def why_loader_is_unsupported(loader: object) -> str:
    return LIBRARY.why_not(["iteration", "total_batch_size", "synchronized_generator", "rng_types"], loader)


def is_dispatcher(loader: object) -> bool:
    """Rank 0 loads the batches of all ranks, and sends them."""
    return type(loader).__name__ == "DataLoaderDispatcher"


def is_shard(batches: object) -> bool:
    return type(batches).__name__ == "BatchSamplerShard"


def with_base(loader: Any, base: Any) -> Any:
    other = object.__new__(type(loader))  # its __class__ is that of its base, which misleads `copy`
    vars(other).update(vars(loader), base_dataloader=base)
    return other


@contextlib.contextmanager
def noting_unprepared(accelerator: Any) -> Iterator[list[Any]]:
    """Yields a list that gets each loader that is prepared meanwhile."""
    loaders = []

    def note(prepare: Callable[..., Any], loader: Any, *args: Any, **named: Any) -> Any:
        loaders.append(loader)
        return prepare(loader, *args, **named)

    with around_calls(accelerator, "prepare_data_loader", note):
        yield loaders


@contextlib.contextmanager
def as_active_loader(accelerator: Any, loader: object) -> Iterator[None]:
    """`gather_for_metrics` then reads its `end_of_dataloader` and its `remainder`."""
    accelerator.gradient_state._add_dataloader(loader)
    try:
        yield
    finally:
        accelerator.gradient_state._remove_dataloader(loader)


def unsharded(batches: Any, world_size: int) -> Any:
    """The batch sampler whose batches the ranks take in turn. None if they share it in any other way."""
    if not is_shard(batches):
        return batches if world_size == 1 else None
    is_usual = batches.num_processes == world_size and batches.even_batches and not batches.split_batches
    return batches.batch_sampler if is_usual else None


class _Listed(list[Any]):
    def __init__(self, batches: list[Any], like: Any) -> None:
        super().__init__(map(list, batches))
        self.batch_size, self.drop_last = getattr(like, "batch_size", None), getattr(like, "drop_last", False)


def _shard(batches: Any, ranks: int, rank: int) -> Any:
    return sys.modules["accelerate.data_loader"].BatchSamplerShard(batches, ranks, rank)


def count_turns(batches: Any, ranks: int) -> int:
    return len(_shard(batches, ranks, 0))


def turns(batches: Any, ranks: int) -> Iterator[list[Any]]:
    """What so many ranks would get. accelerate itself fills the last turn, with samples of the first."""
    rest, first, size = iter(batches), list[Any](), getattr(batches, "batch_size", None)
    while turn := list(itertools.islice(rest, ranks)):
        if ranks == 1 or (len(turn) == ranks and size in (None, len(turn[-1]))):
            first = first or turn
            yield turn
        else:
            shares = [list(_shard(_Listed(first + turn, batches), ranks, rank))[bool(first) :] for rank in range(ranks)]
            yield from map(list, zip(*shares))


class StreamTurns:
    """What so many ranks would get from a stream. Every rank reads all of it."""

    def __init__(self, unprepared: Any, ranks: int, is_dispatched: bool) -> None:
        self._unprepared, self._ranks, self._is_dispatched = unprepared, ranks, is_dispatched
        self.epoch = 0

    def _prepared(self, rank: int) -> Any:
        prepare, ranks = sys.modules["accelerate.data_loader"].prepare_data_loader, self._ranks
        return prepare(
            self._unprepared, None, *((1, 0) if self._is_dispatched else (ranks, rank)), dispatch_batches=False
        )

    def length(self) -> int | None:
        if not hasattr(self._unprepared.dataset, "__len__"):
            return None
        if not self._is_dispatched:
            return len(self._prepared(0))
        batches = len(self._unprepared)
        return batches // self._ranks if self._unprepared.drop_last else -(-batches // self._ranks)

    def __call__(self) -> Iterator[list[Any]]:
        loaders = [self._prepared(rank) for rank in range(1 if self._is_dispatched else self._ranks)]
        for loader in loaders:
            loader.set_epoch(self.epoch)
        if self._is_dispatched:
            return self._dispatched(iter(loaders[0].base_dataloader))
        with torch.random.fork_rng(devices=[]):  # one rank would begin only one of them
            others = [iter(loader.base_dataloader) for loader in loaders[1:]]
        return map(list, zip(loaders[0].base_dataloader, *others))

    def _dispatched(self, batches: Iterator[Any]) -> Iterator[list[Any]]:
        """The dispatcher joins a turn's batches and cuts them evenly. It fills the last turn from the first."""
        tools, ranks, first = sys.modules["accelerate.utils"], self._ranks, None
        while (turn := list(itertools.islice(batches, ranks))) and not (
            len(turn) < ranks and self._unprepared.drop_last
        ):
            joined = tools.concatenate(turn)
            first = tools.slice_tensors(joined, slice(0, ranks)) if first is None else first
            size, extra = divmod(tools.find_batch_size(joined), ranks)
            if extra:
                joined, size = tools.concatenate([joined, first]), size + 1
            yield [tools.slice_tensors(joined, slice(rank * size, (rank + 1) * size)) for rank in range(ranks)]


def set_epoch(loader: Any, stream_turns: object, epoch: int) -> None:
    if isinstance(stream_turns, StreamTurns):
        stream_turns.epoch = epoch
    if hasattr(loader, "set_epoch"):
        loader.set_epoch(epoch)


def _inner_batches(loader: Any) -> Any:
    batches = loader.batch_sampler
    return batches.batch_sampler if is_shard(batches) else batches


def batch_size_of(loader: Any) -> int:
    """Of its inner batch sampler. A batch of any but torch's own counts as one sample, since it cannot be cut."""
    batches = _inner_batches(loader)
    return int(batches.batch_size) if type(batches) is torch.utils.data.BatchSampler else 1


def samples_per_turn(loader: Any) -> int:
    """For one batch on each rank."""
    shard = loader.batch_sampler
    return batch_size_of(loader) * (1 if getattr(shard, "split_batches", True) else int(shard.num_processes))


def sampler_of(loader: Any) -> Any:
    return getattr(_inner_batches(loader), "sampler", None)


def synchronize_generators(loader: Any) -> None:
    """As the start of each epoch does."""
    if loader.rng_types:
        sys.modules["accelerate.utils"].synchronize_rng_states(loader.rng_types, loader.synchronized_generator)


@contextlib.contextmanager
def skipping(loader: Any, done: int, skip: Callable[[Any, int], Any]) -> Iterator[None]:
    """An iterator that begins meanwhile leaves out the epoch's first `done` samples."""
    base, shard, epoch = loader.base_dataloader, copy.copy(loader.batch_sampler), loader.iteration
    whole_turns, extra = divmod(done, samples_per_turn(loader))
    if not extra:
        shard = skip(shard, whole_turns)  # so that it still fills its last turn from the epoch's first
    elif batch_size_of(loader) == 1:
        shard.batch_sampler = skip(shard.batch_sampler, done)
    else:
        if is_shard(shard):
            shard.batch_sampler = copy.copy(shard.batch_sampler)
        inner = shard.batch_sampler if is_shard(shard) else shard
        inner.sampler = skip(inner.sampler, done)
    loader.base_dataloader = pytorch.with_batches(base, shard)
    try:
        yield
    finally:
        loader.base_dataloader, loader.iteration = base, epoch + (len(shard) == 0)
