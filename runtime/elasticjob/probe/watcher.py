"""Watches the training in one process. A step only notes the time and copies a few weights; a thread does the rest."""

from __future__ import annotations

import dataclasses
import os
import sys
import time
from collections.abc import Callable, Mapping
from types import FrameType, ModuleType
from typing import Any

from elasticjob.hooks.imports import after_import
from elasticjob.hooks.installed import callers
from elasticjob.probe import collectives, errors, training_loop, weights
from elasticjob.probe.safety import safely
from elasticjob.probe.schedule import schedule
from elasticjob.probe.step_counter import Follower, counter
from elasticjob.probe.waiting import Waiting
from elasticjob.protocol import channel, wire
from elasticjob.protocol.frames import own_frames
from elasticjob.protocol.messages import Stack
from elasticjob.protocol.schedules import hold_for
from elasticjob.protocol.summaries import Hold, RankSummary, Schedule, Start
from elasticjob.upstream import pytorch

_SCALER_MODULES = ("torch.amp.grad_scaler", "torch.cuda.amp.grad_scaler")


def _is_in_torch_distributed(frame: FrameType | None) -> bool:
    return frame is not None and "/torch/distributed/" in frame.f_code.co_filename


class Watcher:
    def __init__(
        self, env: Mapping[str, str], find_start: Callable[[bool], Start], report_hold: Callable[[Hold], None]
    ) -> None:
        """`find_start` is called before the first step, and told whether the script has loaded its optimizer."""
        self._is_first_rank, self._world_size = env.get("RANK") == "0", int(env.get("WORLD_SIZE", 1))
        self._follower = Follower()
        self._non_finite = weights.NonFinite()
        self._place: list[training_loop.Place] = []
        self._start: Start | None = None
        self._find_start, self._report_hold = find_start, report_hold
        self._earlier_schedule = env.get(channel.SCHEDULE_VARIABLE)
        self._has_loaded_optimizer: bool | None = None
        self._begin_round({})
        counter.on_new_round = safely(lambda: self._begin_round(pytorch.collective_counters()))

    def _begin_round(self, counters: Mapping[str, tuple[int, int]]) -> None:
        self._taken, self._stepped_at, self._waiting = 0, 0.0, Waiting(counters)
        self._sample: weights.WeightSample | None = None

    def install(self) -> None:
        hooks: dict[str, Callable[[ModuleType], None]] = {
            "torch": lambda torch: pytorch.after_each_save(torch, self._after_save),
            "torch.distributed.distributed_c10d": pytorch.check_counters,
            "torch.optim.optimizer": self._watch_optimizers,
            "torch.optim.lr_scheduler": schedule.watch_schedulers,
            "torch.nn.parallel.distributed": weights.watch_ddp,
            "torch.utils.data.dataloader": schedule.watch_loaders,
            "transformers.trainer_callback": schedule.watch_huggingface,
            "lightning.pytorch.strategies.strategy": schedule.watch_lightning,
            "pytorch_lightning.strategies.strategy": schedule.watch_lightning,
            **dict.fromkeys(_SCALER_MODULES, self._watch_scaler),
        }
        for module, hook in hooks.items():
            after_import(module, safely(hook))

    # On the script's thread

    def _watch_optimizers(self, module: ModuleType) -> None:
        before_step = safely(self._before_step)
        module.register_optimizer_step_pre_hook(lambda own, *_: None if pytorch.is_compiling() else before_step(own))
        schedule.watch_optimizers(module)
        counter.watch(module)

    def _before_step(self, optimizer: Any) -> None:
        if not self._follower.follows(optimizer):
            return
        schedule.before_step(optimizer)
        if self._start is None and not counter.is_exact:  # the library makes its own comparison
            self._has_loaded_optimizer = schedule.has_loaded_optimizer
            self._keep_schedule()
        if self._sample is None or self._follower.is_new:
            self._start = self._start or self._find_start(counter.is_exact or schedule.has_loaded_optimizer)
            self._sample = weights.WeightSample(optimizer, self._non_finite)
            self._place = training_loop.places_of(callers(sys._getframe(3)))
        now = time.monotonic()
        if self._taken:
            self._waiting.on_step(now - self._stepped_at)
        self._sample.take(self._taken, counter.last, optimizer)
        self._taken, self._stepped_at = self._taken + 1, now

    def _keep_schedule(self) -> None:
        """Before the first update. It does not return if this world size would change the training."""
        if self._earlier_schedule is None:
            return
        own = schedule.schedule(self._world_size)
        if hold := hold_for(wire.decode(self._earlier_schedule.encode(), Schedule), own):
            self._report_hold(hold)
            while True:
                time.sleep(60)
        if own.why_fixed:
            self._report_hold(Hold.at(self._world_size, own.why_fixed))

    def _after_save(self, file: object, error: Exception | None) -> None:
        if error:
            errors.note_path(error, file)
        elif isinstance(file, (str, os.PathLike)) or hasattr(file, "name"):
            counter.on_save()

    def _watch_scaler(self, module: ModuleType) -> None:
        def note(are_finite: bool) -> None:
            self._non_finite.on_gradients(counter.last + 1, are_finite)

        pytorch.after_each_scaled_step(module, lambda: self._follower.calls, note)

    # On the probe's thread

    @property
    def steps_seen(self) -> int:
        return self._follower.calls

    def look(self) -> None:
        self._waiting.look(pytorch.collective_counters())

    def summary(self, main: FrameType | None, is_final: bool = False) -> RankSummary:
        sample, waiting, start = self._sample, self._waiting, self._start
        if sample and is_final:
            sample.take(None, counter.last)
        if sample:
            sample.update(waiting.step_seconds())
        checksums = sample.checksums() if sample else {}
        non_finite, since = self._non_finite.verdict(is_final)
        is_telling = self._is_first_rank and bool(checksums or self._taken > 1)
        return RankSummary(
            step=counter.last,
            is_numbered=counter.is_numbered,
            taken=self._taken,
            step_seconds=round(waiting.step_seconds(), 6),
            loss=schedule.loss_text(),
            is_waiting=waiting.is_waiting or _is_in_torch_distributed(main),
            wait_share=waiting.share(),
            replicas=sample.replicas if sample else None,
            checksums=checksums,
            bypasses_ddp=sample is not None and sample.bypasses_ddp(),
            non_finite=non_finite,
            non_finite_since=since,
            schedule=schedule.schedule(self._world_size) if self._taken and schedule.is_complete else None,
            has_loaded_optimizer=self._has_loaded_optimizer,
            start=dataclasses.replace(start, checksum=checksums.get("0", 0.0)) if start and is_telling else None,
        )

    def stack(self, main: FrameType | None) -> Stack:
        frames = list(callers(main))
        latest = collectives.latest(pytorch.recorded_collectives())
        return Stack(
            rank=0,
            frames=own_frames((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) for frame in frames),
            in_torch=bool(frames) and "/torch/" in frames[0].f_code.co_filename,
            step=counter.last,
            is_waiting=_is_in_torch_distributed(main) or not all(each.is_finished for each in latest),
            has_left_loop=training_loop.has_left(self._place, training_loop.places_of(frames)),
            collectives=latest,
        )
