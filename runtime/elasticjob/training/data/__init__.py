"""Which samples each rank gets, and how a tracked loop finds its place in them again."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from elasticjob.training.data import loaders
from elasticjob.training.data.cursor import Cursor, OpaqueCursor, RangeCursor
from elasticjob.training.data.sampler import Sampler
from elasticjob.training.data.streams import StreamCursor
from elasticjob.training.data.wrappers import WrapperCursor, wrapped_name
from elasticjob.upstream import accelerate, datasets, pytorch


def cursor_for(items: Iterable[Any]) -> Cursor:
    if isinstance(items, itertools.count):
        first, second = next(items), next(items)
        items = range(first, sys.maxsize if second > first else -sys.maxsize, second - first)
    if isinstance(items, range):
        return RangeCursor(items)
    if isinstance(items, Sequence):
        return Cursor(items)
    if not isinstance(items, DataLoader) and (name := wrapped_name(items)):
        return WrapperCursor(items, name, cursor_for(vars(items)[name]))
    dataset = items.dataset if isinstance(items, DataLoader) else items
    if isinstance(dataset, IterableDataset) or datasets.is_stream(dataset):
        why = datasets.why_unsupported(dataset) if datasets.is_stream(dataset) else ""
        return OpaqueCursor(items, why) if why else StreamCursor(items, dataset)
    if isinstance(sampler := getattr(items, "batch_sampler", items), Sampler):
        return loaders.OwnSamplerCursor(items, sampler)
    if not isinstance(items, DataLoader) or items.batch_sampler is None:
        return OpaqueCursor(items)
    if accelerate.is_loader(items):
        why = accelerate.why_loader_is_unsupported(items)
        return OpaqueCursor(items, why) if why else loaders.AccelerateCursor(items)
    if why := pytorch.why_batches_cannot_be_replaced(items):
        return OpaqueCursor(items, why)
    if type(items.sampler).__iter__ is DistributedSampler.__iter__ and items.batch_size:
        return loaders.DistributedCursor(items)
    return loaders.LoaderCursor(items)
