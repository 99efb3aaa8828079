"""Follows a small sample of the weights, to tell whether they are finite and the same as on other ranks."""

from __future__ import annotations

import collections
import math
import sys
import time
import weakref
from types import ModuleType
from typing import Any

from elasticjob.probe.device_reads import DeviceReads
from elasticjob.probe.safety import safely
from elasticjob.upstream import pytorch

_TENSORS, _VALUES_OF_EACH = 4, 32
_CHECKSUMS_KEPT = 8
_CHECKSUM_SECONDS = 0.5
_NON_FINITE_SECONDS = 5.0  # a script may notice by itself, and go back to a checkpoint
_SKIPPED_STEPS = 30  # by then a GradScaler's scale has fallen from 65,536 to far below 1

_ddps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # with the first rank of each one's group


def watch_ddp(module: ModuleType) -> None:
    def note(ddp: Any) -> None:
        dist, group = sys.modules["torch.distributed"], ddp.process_group
        _ddps[ddp] = 0 if group is dist.group.WORLD else dist.get_process_group_ranks(group)[0]

    pytorch.after_each_ddp(module, safely(note))


def checksum(values: list[float]) -> float:
    """Not a hash, so that machines which round differently still agree closely."""
    return math.log1p(sum(abs(value) * (1 + index % 7 / 7) for index, value in enumerate(values)))


def _spread(items: list[Any], most: int) -> list[Any]:
    return items if len(items) <= most else [items[index * (len(items) - 1) // (most - 1)] for index in range(most)]


def _sample_of(parameter: Any) -> Any:
    tensor = pytorch.local_part(parameter.detach())
    count = min(tensor.numel(), _VALUES_OF_EACH)
    # With an odd stride, the sample does not stay in one column.
    return tensor.as_strided((count,), (max(1, (tensor.numel() // max(count, 1) - 1) | 1),))


class NonFinite:
    """Decides from the samples whether weights or gradients stay non-finite, and since which step."""

    def __init__(self) -> None:
        self._since: int | None = None
        self._seen_at = self._last_seen_at = 0.0
        self._skipped = self._skipped_since = 0

    def on_weights(self, step: int, are_finite: bool, now: float) -> None:
        if are_finite:
            self._since = None
        elif self._since is None:
            self._since, self._seen_at = step, now
        self._last_seen_at = now

    def on_gradients(self, step: int, are_finite: bool) -> None:
        self._skipped_since = self._skipped_since if self._skipped else step
        self._skipped = 0 if are_finite else self._skipped + 1

    def verdict(self, is_final: bool) -> tuple[str, int]:
        if self._since is not None and (is_final or self._last_seen_at >= self._seen_at + _NON_FINITE_SECONDS):
            return "weights", self._since
        return ("gradients", self._skipped_since) if self._skipped >= _SKIPPED_STEPS else ("", 0)


class WeightSample:
    """`take` runs before each step, when a script that averages its weights has just done so."""

    def __init__(self, optimizer: Any, non_finite: NonFinite) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._ddp: Any = lambda: None
        self.replicas: int | None = None
        for ddp, first_rank in list(_ddps.items()):
            shared = [each for name, each in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]
            if not set(map(id, shared)).isdisjoint(map(id, parameters)):
                self._ddp, self.replicas, parameters = weakref.ref(ddp), first_rank, shared
        usable = [each for each in parameters if each.requires_grad and pytorch.is_dense_float(each)]
        self._parameters = [weakref.ref(each) for each in _spread(usable, _TENSORS)]
        self._non_finite = non_finite
        self._reads: DeviceReads[tuple[int | None, int]] = DeviceReads(4096)
        self._overflows: DeviceReads[int] = DeviceReads(4096)
        self._first: dict[int, float] = {}
        self._recent: collections.deque[tuple[int, float]] = collections.deque(maxlen=_CHECKSUMS_KEPT)

    def take(self, taken: int | None, step: int, optimizer: Any = None) -> None:
        """Without the number of steps taken, the sample is not compared with those of other ranks."""
        parameters = [parameter for reference in self._parameters if (parameter := reference()) is not None]
        if parameters:
            self._reads.begin((taken, step), [_sample_of(p) for p in parameters if p.device == parameters[0].device])
        if (ddp := self._ddp()) is not None and pytorch.lets_replicas_differ(ddp):
            self.replicas = None
        if (found := getattr(optimizer, "found_inf", None)) is not None:  # a fused optimizer skips the step itself
            self._overflows.begin(step + 1, [found.view(-1)])

    def update(self, step_seconds: float) -> None:
        """Ranks keep the checksums of steps that are multiples of a power of two, so they have some in common."""
        stride = 1 << max(0, math.ceil(math.log2(_CHECKSUM_SECONDS / max(step_seconds, 1e-4))))
        for (taken, step), values in self._reads.arrived():
            is_finite = math.isfinite(sum(values))
            self._non_finite.on_weights(step, is_finite, time.monotonic())
            if taken is None or not is_finite:
                continue
            if taken < 2:
                self._first[taken] = checksum(values)
            elif taken % stride == 0:
                self._recent.append((taken, checksum(values)))
        for step, values in self._overflows.arrived():
            self._non_finite.on_gradients(step, not any(values))

    def checksums(self) -> dict[str, float]:
        return {str(taken): value for taken, value in [*self._first.items(), *self._recent]}

    def bypasses_ddp(self) -> bool:
        return (ddp := self._ddp()) is not None and not pytorch.has_run_forward(ddp)
