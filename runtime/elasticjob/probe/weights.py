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
_FIRST_STEPS = 3  # whose gradients are compared
_SMALL_BYTES = 4 << 20
_READ_SECONDS = 2.0
_NON_FINITE_SECONDS = 5.0  # a script may notice by itself, and go back to a checkpoint
_NO_RECOVERY = ((200, 60.0), (20, 600.0))  # after so many steps and seconds, we no longer expect that
_SKIPPED_STEPS = 30  # by then a GradScaler's scale has fallen from 65,536 to far below 1
_SKIPPED_FOR_GOOD = 200  # and by then to 0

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


def _samples(tensors: list[Any]) -> list[Any]:
    return [_sample_of(tensor) for tensor in tensors if tensor.device == tensors[0].device]


def _without_masks(values: list[float]) -> list[float]:
    """A weight may be minus infinity on purpose, such as a forbidden transition of a CRF."""
    return [value for value in values if value != -math.inf]


class NonFinite:
    """Decides from the samples whether weights or gradients stay non-finite, and since which step."""

    def __init__(self) -> None:
        self.good_until = 0.0  # when the weights were last finite, on the wall clock
        self._since: int | None = None
        self._seen_at = self._last_seen_at = 0.0
        self._bad_steps = self._skipped = self._skipped_since = 0

    @property
    def has_bad_weights(self) -> bool:
        return self._since is not None

    def on_weights(self, step: int, are_finite: bool, now: float) -> None:
        if are_finite:
            self._since, self.good_until = None, now
        elif self._since is None:
            self._since, self._seen_at, self._bad_steps = step, now, 0
        self._last_seen_at, self._bad_steps = now, self._bad_steps + 1

    def on_gradients(self, step: int, are_finite: bool) -> None:
        self._skipped_since = self._skipped_since if self._skipped else step
        self._skipped = 0 if are_finite else self._skipped + 1

    def verdict(self, is_final: bool) -> tuple[str, int]:
        if self._since is not None and (is_final or self._last_seen_at >= self._seen_at + _NON_FINITE_SECONDS):
            return "weights", self._since
        return ("gradients", self._skipped_since) if self._skipped >= _SKIPPED_STEPS else ("", 0)

    def stays(self) -> bool:
        seconds = self._last_seen_at - self._seen_at
        has_lasted = any(self._bad_steps >= steps and seconds >= least for steps, least in _NO_RECOVERY)
        return (self.has_bad_weights and has_lasted) or self._skipped >= _SKIPPED_FOR_GOOD


class WeightSample:
    """`take` runs before each step, when a script that averages its weights has just done so."""

    def __init__(self, optimizer: Any, non_finite: NonFinite) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.optimizer = weakref.ref(optimizer)
        self._ddp: Any = lambda: None
        self.replicas: int | None = None
        for ddp, first_rank in list(_ddps.items()):
            shared = [each for name, each in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]
            if not set(map(id, shared)).isdisjoint(map(id, parameters)):
                self._ddp, self.replicas, parameters = weakref.ref(ddp), first_rank, shared
        usable = [each for each in parameters if each.requires_grad and pytorch.is_dense_float(each)]
        self._parameters = [weakref.ref(each) for each in _spread(usable, _TENSORS)]
        self._for_the_end = _small_ones(usable)
        self._address = _address(usable)
        self._non_finite = non_finite
        self._reads: DeviceReads[tuple[int | None, int, float]] = DeviceReads(4096)
        self._overflows: DeviceReads[int] = DeviceReads(4096)
        self._gradient_reads: DeviceReads[None] = DeviceReads(_FIRST_STEPS)
        self._first: dict[int, float] = {}
        self._recent: collections.deque[tuple[int, float]] = collections.deque(maxlen=_CHECKSUMS_KEPT)
        self._latest: list[tuple[int, float]] = []
        self.gradients: list[float] = []
        self._collectives = -1
        self.bypasses_ddp = False
        self.shared_at: int | None = None  # the steps taken when the script first changed its weights itself
        self._changes: DeviceReads[int] = DeviceReads(4096)
        self._after_step: tuple[list[Any], int] | None = None  # the sample, and the collectives begun

    def _living(self) -> list[Any]:
        return [parameter for reference in self._parameters if (parameter := reference()) is not None]

    def take(self, taken: int, step: int, optimizer: Any) -> None:
        if parameters := self._living():
            self._check_sharing(taken, parameters)
            if self._for_the_end and _address(parameters) != self._address:  # its optimizer replaces the memory
                self._for_the_end = []
            self._reads.begin((taken, step, time.time()), _samples(parameters))
        if taken < _FIRST_STEPS:
            self._take_gradients(parameters)
        if (ddp := self._ddp()) is not None:
            self.bypasses_ddp = not pytorch.has_run_forward(ddp)
            self.replicas = None if pytorch.lets_replicas_differ(ddp) else self.replicas
        if (found := getattr(optimizer, "found_inf", None)) is not None:  # a fused optimizer skips the step itself
            self._overflows.begin(step + 1, [found.view(-1)])

    def _take_gradients(self, parameters: list[Any]) -> None:
        """Only those of a step with a collective can have been exchanged."""
        before, self._collectives = self._collectives, pytorch.collectives_started()
        gradients = [each.grad for each in parameters if each.grad is not None and pytorch.is_dense_float(each.grad)]
        if gradients and self._collectives > max(before, 0):
            self._gradient_reads.begin(None, _samples(gradients))

    def after_step(self) -> None:
        """A script that leaves DDP out may be doing local SGD by hand."""
        if self.bypasses_ddp and self.shared_at is None and (parameters := self._living()):
            self._after_step = [each.clone() for each in _samples(parameters)], pytorch.collectives_started()

    def _check_sharing(self, taken: int, parameters: list[Any]) -> None:
        after_step, self._after_step = self._after_step, None
        if after_step and pytorch.collectives_started() > after_step[1]:
            pairs = zip(after_step[0], _samples(parameters))
            self._changes.begin(taken, [old != new for old, new in pairs if old.device == new.device] or after_step[0])

    def take_now(self, taken: int | None, step: int) -> None:
        """Before a save, and at exit. Without the number of steps taken, it is not compared with other ranks."""
        if tensors := self._living() or self._for_the_end:
            self._reads.begin((taken, step, time.time()), _samples(tensors))
        self._reads.wait(_READ_SECONDS)

    def update(self, step_seconds: float) -> None:
        """Ranks keep the checksums of steps that are multiples of a power of two, so they have some in common."""
        stride = 1 << max(0, math.ceil(math.log2(_CHECKSUM_SECONDS / max(step_seconds, 1e-4))))
        for changed_at, differs in self._changes.arrived():
            self.shared_at = changed_at if self.shared_at is None and any(differs) else self.shared_at
        for (taken, step, at), with_masks in self._reads.arrived():
            values = _without_masks(with_masks)
            is_finite = math.isfinite(sum(values))
            self._non_finite.on_weights(step, is_finite, at)
            if taken is None or not is_finite:
                continue
            self._latest = [(taken, checksum(values))]
            if taken < 2 or taken == self.shared_at:
                self._first.update(self._latest)
            elif taken % stride == 0:
                self._recent += self._latest
        for _, values in self._gradient_reads.arrived():
            self.gradients.append(total if math.isfinite(total := checksum(values)) else 0.0)
        for step, values in self._overflows.arrived():
            self._non_finite.on_gradients(step, not any(values))

    def checksums(self, is_final: bool) -> dict[str, float]:
        pairs = [*self._first.items(), *self._recent, *self._latest * is_final]
        return {str(taken): value for taken, value in pairs}


def _address(parameters: list[Any]) -> int:
    return int(pytorch.local_part(parameters[0]).data_ptr()) if parameters else 0


def _small_ones(parameters: list[Any]) -> list[Any]:
    """They share the weights' memory, and outlast a model that is freed when the script's main function returns."""
    tensors = (pytorch.local_part(parameter.detach()) for parameter in parameters)
    return _spread([tensor for tensor in tensors if 0 < tensor.untyped_storage().nbytes() <= _SMALL_BYTES], _TENSORS)
