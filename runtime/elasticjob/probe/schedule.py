"""Learns the global batch, the last step, the rate, its schedule and the loss, as far as a script shows them."""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from elasticjob.hooks.bytecode import loops_around
from elasticjob.hooks.installed import callers
from elasticjob.probe.device_reads import DeviceReads
from elasticjob.probe.safety import safely
from elasticjob.probe.step_counter import counter
from elasticjob.protocol.summaries import Schedule
from elasticjob.protocol.text import shorten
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


def _describe(scheduler: Any) -> str:
    """Its whole numbers are counts of steps, such as T_max, or those that a LambdaLR's function holds."""
    numbers = {name: value for name, value in vars(scheduler).items() if name != "last_epoch" and name[0] != "_"}
    return _with_counts(scheduler, numbers | _numbers_in_function(scheduler))


def describe_function(scheduler: Any) -> str:
    """Only the part of a scheduler that its state does not hold. Empty if it has none."""
    return _with_counts(scheduler, numbers) if (numbers := _numbers_in_function(scheduler)) else ""


def _numbers_in_function(scheduler: Any) -> dict[str, Any]:
    function = next(iter(getattr(getattr(scheduler, "scheduler", scheduler), "lr_lambdas", [])), None)
    if inspect.isfunction(function):
        found = inspect.getclosurevars(function)
        return {**found.globals, **found.nonlocals}
    return dict(getattr(function, "keywords", {}))


def _with_counts(scheduler: Any, numbers: dict[str, Any]) -> str:
    counts = ", ".join(f"{name}={value}" for name, value in numbers.items() if type(value) is int)
    return f"{type(scheduler).__name__}({counts})"


def _watch_trainer(library: Library, module: ModuleType, kind: str, **watches: Callable[..., None]) -> None:
    if library.allows("watching the Trainer's steps and loss", [f"{kind}.{method}" for method in watches], module):
        for method, watch in watches.items():
            after_each_call(getattr(module, kind), method, safely(watch))


class ScheduleWatch:
    def __init__(self) -> None:
        self.last_step: float = 0
        self.loss: object = None
        self.has_loaded_optimizer = False
        self.why_fixed = ""  # set for a Trainer that the library could not be attached to
        self.rate_follows_steps = False
        self._global_batch = self._epoch_length = 0
        self._has_trainer = self._is_in_epochs = False
        self._batches: Any = None  # the sampler of the loader that was read last
        self._last_rates: tuple[float, ...] = ()
        self.after_load: Callable[[Any], None] = lambda optimizer: None
        self._schedulers: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
        self._scheduler = ""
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
        self.after_load(optimizer)

    def watch_schedulers(self, module: ModuleType) -> None:
        def note(scheduler: Any) -> None:
            self._schedulers.setdefault(scheduler.optimizer, []).append(_describe(scheduler))

        pytorch.after_each_scheduler(module, safely(note))

    def watch_loaders(self, module: ModuleType) -> None:
        def count(batch_size: int, batches: Any) -> None:
            self._samples[-1] += batch_size
            self._batches = batches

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
            self._scheduler = shorten(" and ".join(self._schedulers.get(optimizer, [])), 200)
            self._measure_epoch()
        self._follow_rate(optimizer)
        if len(self._samples) <= _STEPS_COUNTED:
            self._samples.append(0)
        if len(self._samples) == _STEPS_COUNTED + 1:
            self._samples.append(0)
            self._stop_counting()

    def _measure_epoch(self) -> None:
        """Only in a loop within a loop. The length of any other batch sampler may take long, or need a collective."""
        self._is_in_epochs = sum(map(loops_around, callers(sys._getframe()))) > 1 and not self._has_trainer
        if self._is_in_epochs and type(self._batches).__name__ in ("BatchSampler", "BatchSamplerShard"):
            with contextlib.suppress(TypeError):  # a stream has none
                self._epoch_length = _whole(len(self._batches))

    def _follow_rate(self, optimizer: Any) -> None:
        """A rate that moves with the epochs does not change at two steps in a row."""
        if not self.rate_follows_steps and isinstance(rate := optimizer.param_groups[0].get("lr"), (int, float)):
            self._last_rates = (*self._last_rates[-2:], rate)
            self.rate_follows_steps = len(set(self._last_rates)) == 3

    def schedule(self, world_size: int) -> Schedule:
        """The library keeps the global batch, or warns by itself."""
        counts = set(self._samples[1:_STEPS_COUNTED]) if len(self._samples) > _STEPS_COUNTED else set()
        batch = self._global_batch or (counts.pop() * world_size if len(counts) == 1 else 0)
        return Schedule(
            global_batch=0 if counter.is_exact else _whole(batch),
            last_step=_whole(self.last_step),
            learning_rate=self._rate,
            loaded_rate=self._loaded_rate,
            has_trainer=self._has_trainer,
            world_size=world_size,
            scheduler=self._scheduler,
            epoch_length=self._epoch_length,
            rate_follows_steps=self.rate_follows_steps,
            is_kept=counter.is_exact,
            why_fixed=self.why_fixed,
        )

    @property
    def is_complete(self) -> bool:
        """Whether the script has taken enough steps to show its global batch."""
        return len(self._samples) > _STEPS_COUNTED or bool(self._global_batch)

    @property
    def has_optimizer(self) -> bool:
        return bool(self._given_rates)

    def loss_text(self) -> str:
        for passes, (loss,) in self._losses.arrived():
            self.loss = loss * passes
        return f"{self.loss:.4g}" if isinstance(self.loss, (int, float)) and not math.isinf(self.loss) else ""


schedule = ScheduleWatch()
