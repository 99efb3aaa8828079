"""Sums a step's gradients over all ranks. Its loss travels in the same collectives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from elasticjob.training.group.process_group import ProcessGroup

_BUCKET_BYTES = 25 << 20
_ALONE_BYTES = 4 << 20  # copying a larger tensor into a bucket costs more than a collective of its own


def _buckets(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[torch.Tensor], int]] = {}
    for tensor in tensors:
        size, kind = tensor.numel() * tensor.element_size(), (tensor.dtype, tensor.device)
        if size >= _ALONE_BYTES and tensor.is_contiguous():
            yield [tensor]
            continue
        bucket, filled = filling.pop(kind, ([], 0))
        bucket.append(tensor)
        if filled + size >= _BUCKET_BYTES:
            yield bucket
        else:
            filling[kind] = bucket, filled + size
    yield from (bucket for bucket, _ in filling.values())


def _gradient(parameter: torch.Tensor) -> torch.Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    if parameter.grad.is_sparse:
        raise ValueError("sparse gradients need the model to be wrapped in DistributedDataParallel")
    return parameter.grad


def _all_reduce_bucket(group: ProcessGroup, bucket: list[torch.Tensor]) -> None:
    if len(bucket) == 1 and bucket[0].is_contiguous():
        group.all_reduce(bucket[0])
        return
    flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
    group.all_reduce(flat)
    for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket])):
        tensor.copy_(part.view(tensor.shape))


@torch.no_grad()
def all_reduce(
    group: ProcessGroup, parameters: Sequence[torch.Tensor], loss: torch.Tensor | float, device: torch.device
) -> float:
    """Returns the sum of the losses. A parameter that no rank used is left without a gradient, as on one rank."""
    if group.world_size == 1:
        return float(loss)
    numbers = torch.tensor([0.0, *(each.grad is not None for each in parameters)], dtype=torch.float32, device=device)
    numbers[0] = loss
    with group.with_deadline():  # any use of a GPU may wait for an earlier collective
        for bucket in _buckets([*map(_gradient, parameters), numbers]):
            _all_reduce_bucket(group, bucket)
        total, *users = group.read(numbers)
    group.confirm()
    for parameter, count in zip(parameters, users):
        if not count:
            parameter.grad = None
    return total
