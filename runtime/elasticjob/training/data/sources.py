"""Where a Trainer's loader gets its batches, and what each of the starting ranks would get from it."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from elasticjob.training.data.dealing import Layout
from elasticjob.training.data.loaders import share_of_rest, share_size, undivided_order
from elasticjob.upstream import accelerate, lightning, pytorch, swift

Turns = Callable[[], Iterator[list[Any]]]


class Source(NamedTuple):
    own: Iterable[Any]  # this rank's batches of indices, or of a stream's samples
    sampler: object = None  # whose state decides their order. None for a stream
    turns: Turns | None = None  # None if the loader is not understood
    length: int | None = None  # of an epoch, in turns
    why_unknown: str = ""
    is_even: bool = False  # its batches have one size, but for the last
    is_eager: bool = False  # it draws its order when its iterator is made, and not with its first batch

    @property
    def is_stream(self) -> bool:
        return self.sampler is None


def batch_size_of(loader: Any) -> int:
    """0 if it has none."""
    size = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", 0)
    return size if isinstance(size, int) else 0


def has_batch_sampler(loader: Any) -> bool:
    """Whether it is a DataLoader that loads just what its batch sampler says."""
    base = getattr(loader, "base_dataloader", loader)
    if not isinstance(base, DataLoader) or not (type(base).__iter__ is DataLoader.__iter__ or swift.is_loader(base)):
        return False
    is_plain = not (isinstance(base.dataset, IterableDataset) or accelerate.is_dispatcher(loader))
    is_in_order = getattr(base, "in_order", True) and not pytorch.why_batches_cannot_be_replaced(base)
    return is_plain and is_in_order and base.batch_sampler is not None and _length(base) is not None


def is_read_whole(loader: Any) -> bool:
    """Whether every rank goes through all of its samples, at any size."""
    return has_batch_sampler(loader) and type(getattr(loader.batch_sampler, "sampler", None)) is SequentialSampler


def with_batches(loader: Any, batches: object) -> Any:
    """A copy of a loader for which `has_batch_sampler` holds."""
    base = pytorch.with_batches(getattr(loader, "base_dataloader", loader), batches, is_lasting=True)
    return accelerate.with_base(loader, base) if accelerate.is_loader(loader) else base


def _length(items: Any) -> int | None:
    try:
        return len(items)
    except (TypeError, NotImplementedError):
        return None


def _unknown(loader: Any, what: object) -> Source:
    why = f"ElasticJob cannot tell how {type(what).__name__} divides the data among the ranks"
    why += ". Use one DataLoader, with a DistributedSampler or with a sampler that the framework divides"
    if not has_batch_sampler(loader):
        return Source(loader, length=_length(loader), why_unknown=why)
    own = loader.batch_sampler
    return Source(own, own, None, len(own), why, is_eager=_is_eager(own))


def _is_eager(batches: Any) -> bool:
    return not (inspect.isgeneratorfunction(type(batches).__iter__) or accelerate.is_shard(batches))


def source_of(loader: Any, layout: Layout, rank: int, world_size: int, unprepared: Any = None) -> Source:
    """`unprepared` is what accelerate has made the loader from."""
    if accelerate.is_loader(loader) and isinstance(getattr(unprepared, "dataset", None), IterableDataset):
        turns = accelerate.StreamTurns(unprepared, layout.ranks, accelerate.is_dispatcher(loader))
        return Source(loader, None, turns, turns.length())
    if not has_batch_sampler(loader):
        return _unknown(loader, getattr(loader, "dataset", loader) if type(loader) is DataLoader else loader)
    if accelerate.is_loader(loader):
        return _of_accelerate(loader, layout, world_size)
    if swift.is_loader(loader):
        own, length = loader.batch_sampler, swift.count_turns(loader, layout.ranks)
        return Source(own, own, lambda: swift.turns(loader, layout.ranks), length, is_even=True)
    return _of_distributed_sampler(loader, layout, rank, world_size)


def _of_accelerate(loader: Any, layout: Layout, world_size: int) -> Source:
    own = loader.batch_sampler
    if (inner := accelerate.unsharded(own, world_size)) is None:
        return _unknown(loader, getattr(own, "batch_sampler", own))
    length = accelerate.count_turns(inner, layout.ranks)
    is_even = bool(getattr(inner, "batch_size", None))
    return Source(own, inner, lambda: accelerate.turns(inner, layout.ranks), length, "", is_even, _is_eager(own))


def _of_distributed_sampler(loader: Any, layout: Layout, rank: int, world_size: int) -> Source:
    own = loader.batch_sampler
    sampler: Any = getattr(own, "sampler", None)
    is_divided = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
    is_divided |= lightning.is_sampler_wrapper(sampler)
    if is_divided:
        is_known = (sampler.rank, sampler.num_replicas) == (rank, world_size)
    else:
        is_known = world_size == 1 and _length(sampler) is not None and "WORLD_SIZE" not in os.environ
    if not is_known:
        return _unknown(loader, sampler if type(own) is BatchSampler else own)
    size, drop_last = len(sampler.dataset if is_divided else sampler), is_divided and sampler.drop_last

    def batches(indices: Iterable[int]) -> Any:
        other = copy.copy(own)
        other.sampler = indices
        if type(own) is BatchSampler:
            other.batch_size = layout.batch
        return other

    def turns() -> Iterator[list[Any]]:
        order = undivided_order(sampler) if is_divided else list(sampler)
        shares = (share_of_rest(order, 0, each, layout.ranks, drop_last) for each in range(layout.ranks))
        return map(list, zip(*map(batches, shares)))

    each = share_size(size, layout.ranks, drop_last)
    is_own = layout.ranks == world_size and batch_size_of(loader) == layout.batch
    length = len(own) if is_own else len(batches(range(each)))
    return Source(own, own, turns, length, "", type(own) is BatchSampler, _is_eager(own))
