"""Lightning's Trainer. Its state is stored as the checkpoint that Lightning would have saved at the last mark."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.utils.data import SequentialSampler

from elasticjob.training.adapters.framework import FrameworkAdapter
from elasticjob.training.data.sampler import Position
from elasticjob.training.session import Session, Tree
from elasticjob.upstream import lightning

_KEY = "elasticjob"
_SAVES, _VALIDATION = "saves", "validation"  # what is due first, in the order of a step's tail
_OF_SESSION = ("model", "optimizer", "optimizer_type", "extra", "on_device", "behind")


class LightningAdapter(FrameworkAdapter):
    file = "lightning.ckpt"

    def check(self) -> None:
        lightning.check(self.trainer)

    def install(self) -> None:
        if not lightning.use_all_pods(self.trainer):
            self.refuse_training_alone(1, 'give the Trainer strategy="ddp"')
        self._position, self._steps, self._due = Position(), 0, ""
        self._is_in_epoch = self._has_ended = False
        self._loaded: Tree = {}  # our part of the checkpoint that Lightning has loaded
        self._factor, self._on_sigterm = 1.0, signal.getsignal(signal.SIGTERM)
        hooks = {name: getattr(self, name) for name in dir(self) if name.startswith("on_")}
        lightning.install(self.trainer, self._fit, self._loader, hooks)

    def _fit(self, fit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Resumes from the newest state. A checkpoint that the script names is used only if there is none."""
        trainer, settings = self.trainer, self.settings
        if lightning.is_only_tuning(trainer):
            return fit(*args, **kwargs)
        if "WORLD_SIZE" in os.environ:  # or else Lightning starts the other processes itself, later
            trainer.strategy.setup_environment()
        folder = settings.folder or Path(trainer.default_root_dir, "checkpoints")
        self.session, self.save_steps = (
            Session(trainer.strategy.root_device, folder, settings.keep),
            settings.save_every,
        )
        self._restored: Tree = {}
        self._has_ended = False
        self.session.resume(self, saves_itself=lightning.is_sharded(trainer))
        restored, self._restored = self._restored, {}
        self._has_resumed = bool(restored)
        with lightning.hooked(trainer, self._run, self._after_batch_hooks, self._end_batch, self._end_epoch):
            kwargs |= lightning.arguments_to_resume(trainer, fit, restored, kwargs)
            del restored
            return fit(*args, **kwargs)

    # The state

    def _own(self) -> Tree:
        own = {"position": list(self._position), "steps": self._steps, "passes": self.sampler.passes, "due": self._due}
        stopped_in = self.session.job if self.trainer.should_stop else ""
        return {**own, "stopped_in": stopped_in, "is_in_epoch": self._is_in_epoch, "has_ended": self._has_ended}

    def mark(self) -> Tree:
        small = lightning.small_state(self.trainer)
        return {"lightning": {**small, _KEY: {**self._own(), "metrics": lightning.metrics(self.trainer)}}}

    def capture(self, tree: Tree) -> Tree:
        own, extra = dict(tree["ranks"][0]), tree["extra"]
        optimizers = [tree["optimizer"], *(state for name, state in extra.items() if name.startswith("optimizer"))]
        schedulers = [state for name, state in extra.items() if name.startswith("scheduler")]
        checkpoint = lightning.checkpoint(self.trainer, own.pop("lightning"), tree["model"], optimizers, schedulers)
        progress = {name: value for name, value in tree.items() if name not in _OF_SESSION}
        return {**checkpoint, **progress, "ranks": [own]}

    def restore(self, tree: Tree) -> None:
        self._restored = tree

    def write(self, path: Path) -> None:
        self.trainer.save_checkpoint(path, weights_only=False)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: Tree) -> None:
        if hasattr(self, "sampler"):
            checkpoint.update({_KEY: self._own(), "step": self._steps})

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: Tree) -> None:
        if trainer.state.fn == "fit" and (loaded := checkpoint.get(_KEY)):
            self._loaded, self._position, self._steps = loaded, Position(*loaded["position"]), loaded["steps"]

    # The data

    def _loader(self, process: Callable[[Any], Any], loader: Any) -> Any:
        trainer = self.trainer
        if trainer.training:
            order = {"seed": int(os.environ.get("PL_GLOBAL_SEED", 0)), "drop_last": getattr(loader, "drop_last", False)}
            order["shuffle"] = not isinstance(getattr(loader, "sampler", None), SequentialSampler)
            loader = self.deal(loader, getattr(loader, "batch_size", 0), trainer.accumulate_grad_batches, **order)
            self._seek(self._position)
            trainer.accumulate_grad_batches = self.sampler.passes
        return process(loader)

    def _seek(self, position: Position) -> None:
        self._position = position
        self.sampler.seek(position, self.trainer.global_rank, self.trainer.world_size)

    # The loop

    def _run(self, run: Callable[[], None]) -> None:
        """Lightning has made its objects, and has loaded the state into them."""
        trainer, session, (loaded, self._loaded) = self.trainer, self.session, (self._loaded, {})
        trainer.fit_loop.setup_data()
        if not hasattr(self, "sampler"):  # it has no batch to train on
            return run()
        if session.job:
            signal.signal(signal.SIGTERM, self._on_sigterm)  # Lightning's runs a collective, which may never return
        if loaded:
            is_in_epoch = lightning.resume_loop(trainer, loaded["passes"], self.sampler.passes, loaded.get("metrics"))
            self._is_in_epoch = is_in_epoch = is_in_epoch or (self._has_resumed and loaded.get("is_in_epoch", False))
            # A checkpoint that Lightning itself has saved does not say how much of its tail was done.
            self._due = loaded.get("due", _VALIDATION) if is_in_epoch and self._has_resumed else ""
            trainer.should_stop = bool(session.job) and loaded.get("stopped_in") == session.job
            self._has_ended = loaded.get("has_ended", False) and trainer.fit_loop.done
            lightning.go_on_from_here(trainer, is_in_epoch, self._has_ended, self._finish_restored_tail)
        self._kept = lightning.objects(trainer)
        session.keep(*self._kept)
        session.begin(self._steps)
        try:
            run()
            self._has_ended = True
            session.mark(together=True)
            session.finish(of_all_ranks=True)
        finally:
            session.leave_loop()
        return None

    def _finish_restored_tail(self, end_batch: Callable[[], None]) -> None:
        self.session.put_back()  # hooks such as on_train_start have run again
        if self._due == _SAVES:
            lightning.save_as_after_a_batch(self.trainer)
        if self._due:
            self._run_validation(end_batch)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self.session.before_update(optimizer)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        if hasattr(self, "session"):
            self.session.hand_over(is_exiting=True)  # Lightning is about to take its objects apart

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if (objects := lightning.objects(trainer)) != self._kept:  # the script has replaced its optimizers
            self._kept = objects
            self.session.keep(*objects)
        passes = self.sampler.passes
        share = self.sampler.shares(self._position)[index % passes]
        self._factor = share.weight * passes * trainer.world_size  # undoes Lightning's even average

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        loss.register_hook(lambda gradient: gradient * self._factor)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        ends_epoch = index + 1 >= trainer.num_training_batches  # limit_train_batches may end it early
        if (index + 1) % self.sampler.passes == 0 or ends_epoch:
            self._steps, self._is_in_epoch = self._steps + 1, True
            self._seek(Position(self._position.epoch + 1) if ends_epoch else self.sampler.after(self._position))
            has_rest = lightning.has_later_hooks(trainer)
            self._due = _SAVES if has_rest else _VALIDATION
            self.session.count_step(is_marked_next=True)
            self.session.mark(has_rest=has_rest)

    def _after_batch_hooks(self) -> None:
        """The module's on_train_batch_end follows every callback's, and many update a moving average of the weights."""
        if self._due == _SAVES and self.trainer.training:
            self._due = _VALIDATION
            self.session.mark()

    def _end_batch(self, end_batch: Callable[[], None]) -> None:
        if not self._due:  # a micro-batch
            return end_batch()
        self._run_validation(end_batch)
        return None if lightning.is_epoch_over(self.trainer) else self.session.end_step()

    def _run_validation(self, end_batch: Callable[[], None]) -> None:
        """At an epoch's end, the validation counts only with the hooks that use its metrics."""
        validations = lightning.validation_batches(self.trainer)
        end_batch()
        if not lightning.is_epoch_over(self.trainer):
            self._due = ""
            if lightning.validation_batches(self.trainer) != validations:
                self.session.mark(together=True)

    def _end_epoch(self, end_epoch: Callable[[], None]) -> None:
        end_epoch()
        self._due, self._is_in_epoch = "", False
        self._seek(Position(self._position.epoch + bool(self._position.offset)))
        self.session.mark(together=True)
        if not self.trainer.fit_loop.done:
            self.session.end_step()
