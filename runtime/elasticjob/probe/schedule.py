"""Learns the global batch, the last step, the learning rate and the loss, as far as the script shows them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from elasticjob.probe.device_reads import DeviceReads
from elasticjob.probe.safety import safely
from elasticjob.probe.step_counter import counter
from elasticjob.protocol.summaries import Schedule
from elasticjob.upstream import lightning, pytorch, transformers
from elasticjob.upstream.patches import after_each_call
from elasticjob.upstream.support import Library

_STEPS_COUNTED = 4
_LARGEST = 2**31 - 1


def _base_rate(optimizer: Any) -> float:
    """A scheduler keeps the rate that it began with. Reading a rate that is a tensor might wait for a GPU."""
    group = optimizer.param_groups[0] if optimizer.param_groups else {}
    rate = group.get("initial_lr", group.get("lr"))
    return float(rate) if isinstance(rate, (int, float)) and 0 < rate < _LARGEST else 0.0


def _whole(number: float) -> int:
    return int(number) if 0 < number <= _LARGEST else 0


def _watch_trainer(library: Library, module: ModuleType, kind: str, **watches: Callable[..., None]) -> None:
    if library.allows("watching the Trainer's steps and loss", [f"{kind}.{method}" for method in watches], module):
        for method, watch in watches.items():
            after_each_call(getattr(module, kind), method, safely(watch))


class ScheduleWatch:
    def __init__(self) -> None:
        self.last_step: float = 0
        self.loss: object = None
        self.has_loaded_optimizer = False
        self._global_batch = 0
        self._has_trainer = False
        self._rate = self._loaded_rate = 0.0
        self._given_rates: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()
        self._loaded_rates: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()
        self._samples = [0]  # that this rank has loaded for each of its first steps
        self._stop_counting: Callable[[], None] = lambda: None
        self._losses: DeviceReads[float] = DeviceReads(2)

    def watch_optimizers(self, module: ModuleType) -> None:
        pytorch.watch_optimizer_settings(module, safely(self._on_group), safely(_base_rate), safely(self._after_load))

    def _on_group(self, optimizer: Any) -> None:
        """Any later look would see the place in a schedule, which many scripts write into the groups themselves."""
        self._given_rates.setdefault(optimizer, _base_rate(optimizer))

    def _after_load(self, optimizer: Any, rate_before: float) -> None:
        if (rate := _base_rate(optimizer)) != rate_before:
            self._loaded_rates[optimizer] = rate
        self.has_loaded_optimizer |= bool(optimizer.state) or rate != rate_before

    def watch_loaders(self, module: ModuleType) -> None:
        def count(batch_size: int) -> None:
            self._samples[-1] += batch_size

        self._stop_counting = pytorch.after_each_batch(module, safely(count))

    def watch_huggingface(self, module: ModuleType) -> None:
        def on_begin(handler: Any, args: Any, state: Any, *rest: object, **named: object) -> None:
            batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
            self._on_trainer(state.global_step, state.max_steps, batch)

        def on_log(handler: Any, args: Any, state: Any, control: Any, logs: Any, **named: object) -> None:
            self.loss = logs.get("loss", self.loss)

        _watch_trainer(transformers.LIBRARY, module, "CallbackHandler", on_train_begin=on_begin, on_log=on_log)

    def watch_lightning(self, module: ModuleType) -> None:
        def on_begin(strategy: Any) -> None:
            trainer = strategy.lightning_module.trainer
            self._on_trainer(trainer.global_step, trainer.estimated_stepping_batches, 0)

        def on_backward(strategy: Any, closure_loss: Any, *rest: object, **named: object) -> None:
            if closure_loss.numel() == 1:
                passes = strategy.lightning_module.trainer.accumulate_grad_batches
                self._losses.begin(passes, [closure_loss.detach().view(1)])

        _watch_trainer(lightning.LIBRARY, module, "Strategy", on_train_start=on_begin, backward=on_backward)

    def _on_trainer(self, step: int, last_step: float, global_batch: int) -> None:
        self._has_trainer, self.last_step, self._global_batch = True, last_step, global_batch
        counter.resume_after(step)

    def before_step(self, optimizer: Any) -> None:
        if len(self._samples) == 1:
            given, loaded = self._given_rates.get(optimizer, 0.0), self._loaded_rates.get(optimizer, 0.0)
            self._rate, self._loaded_rate = given, loaded if given != loaded == _base_rate(optimizer) else 0.0
        if len(self._samples) <= _STEPS_COUNTED:
            self._samples.append(0)
        if len(self._samples) == _STEPS_COUNTED + 1:
            self._samples.append(0)
            self._stop_counting()

    def schedule(self, world_size: int) -> Schedule | None:
        """None until the script has taken enough steps. The library keeps the global batch, or warns by itself."""
        if len(self._samples) <= _STEPS_COUNTED and not self._global_batch:
            return None
        counts = set(self._samples[1:_STEPS_COUNTED])
        batch = self._global_batch or (counts.pop() * world_size if len(counts) == 1 else 0)
        batch = 0 if counter.is_exact else _whole(batch)
        return Schedule(batch, _whole(self.last_step), self._rate, self._loaded_rate, self._has_trainer, world_size)

    def loss_text(self) -> str:
        for passes, (loss,) in self._losses.arrived():
            self.loss = loss * passes
        return f"{self.loss:.4g}" if isinstance(self.loss, (int, float)) and not math.isinf(self.loss) else ""


schedule = ScheduleWatch()
