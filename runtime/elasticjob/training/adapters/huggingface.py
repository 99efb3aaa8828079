"""Hugging Face's Trainer. It keeps its own checkpoints in `output_dir`, and knows only how to resume from a folder."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from elasticjob.training.adapters.framework import FrameworkAdapter
from elasticjob.training.data.sampler import Position, Share
from elasticjob.training.session import Session, Tree
from elasticjob.upstream import transformers


class TrainerAdapter(FrameworkAdapter):
    has_trainer_checkpoints = True

    def check(self) -> None:
        transformers.check(self.trainer)

    def install(self) -> None:
        self.refuse_training_alone(self.trainer.args.world_size, "without GPUs, give TrainingArguments use_cpu=True")
        self._shares: list[Share] = []  # what is left of the current step
        transformers.install(self.trainer, self._train, self._loader, self._loss)

    def _train(self, train: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Resumes from the newest state. A checkpoint that the script names is used only if there is none."""
        trainer, trial = self.trainer, kwargs.get("trial", args[0] if args else None)
        usual_folder = Path(transformers.output_folder(trainer, trial)).absolute()
        self.session = session = Session(trainer.args.device, usual_folder)
        self._restored: Tree = {}
        self._has_ended_epoch, self._is_over = True, False
        self._is_sharded = transformers.is_sharded(trainer)
        session.resume(self, saves_itself=self._is_sharded)
        first = None if resume_from_checkpoint is True and session.folder == usual_folder else resume_from_checkpoint
        events = {
            "on_train_begin": self._on_train_begin,
            "on_epoch_begin": self._on_epoch_begin,
            "on_step_begin": self._on_step_begin,
            "on_pre_optimizer_step": self._on_pre_optimizer_step,
            "on_epoch_end": self._on_epoch_end,
        }
        with contextlib.ExitStack() as stack:
            stack.callback(session.leave_loop)
            stack.enter_context(transformers.hooked(trainer, str(session.folder), events, self._do_tail))
            first = self._restored.get("own_checkpoint", first)
            if state := self._restored.get("trainer"):
                first = stack.enter_context(transformers.resuming_from(trainer, state, session.restore_generators))
            self._arguments = trial, kwargs.get("ignore_keys_for_eval", args[1] if args[1:] else None)
            return train(first, *args, **kwargs)

    # The state

    def mark(self) -> Tree:
        return {"trainer": transformers.small_state(self.trainer, self._note())}

    def _note(self, is_saving: bool = False) -> Tree:
        """It travels in Trainer's own state, so that Trainer's checkpoints have it too."""
        control = self.trainer.control
        due = {name: getattr(control, name) and not is_saving for name in ("should_evaluate", "should_save")}
        return {
            "job": self.session.job,
            "place": self.session.place,
            "has_ended_epoch": self._has_ended_epoch,
            "due": due,
        }

    def capture(self, tree: Tree) -> Tree:
        own = dict(tree["ranks"][0])
        return {**tree, "trainer": transformers.state_json(self.trainer, own.pop("trainer")), "ranks": [own]}

    def restore(self, tree: Tree) -> None:
        self._restored = {name: tree[name] for name in ("trainer", "own_checkpoint") if name in tree}

    def write(self, path: Path) -> None:
        transformers.save_whole(self.trainer, self._note())
        self.session.on_own_save(path)

    # The data

    def _loader(self, get_loader: Callable[[], Any]) -> Any:
        """An epoch has the same number of steps at any world size, so the last step and the schedule do not change."""
        usual, args = get_loader(), self.trainer.args
        order = {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "drop_last": args.dataloader_drop_last,
        }
        usual = getattr(usual, "base_dataloader", usual)
        loader = self.deal(usual, args.train_batch_size, args.gradient_accumulation_steps, **order)
        self.sampler.seek(Position(), args.process_index, args.world_size)
        args.gradient_accumulation_steps, args.average_tokens_across_devices = self.sampler.passes, True
        return loader

    def _loss(self, compute: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._shares:  # it is evaluating
            return compute(model, inputs, *args, **kwargs)
        share, trainer = self._shares.pop(0), self.trainer
        all_labels = kwargs.get("num_items_in_batch")  # in the global batch, where Trainer counts them
        if all_labels is None:
            factor = share.weight * trainer.args.world_size
        else:
            # Some models take that number and ignore it. Given this micro-batch's own, all of them return its mean.
            kwargs["num_items_in_batch"] = own_labels = inputs["labels"].ne(-100).sum().clamp(min=1)
            factor = bool(share.weight) * own_labels / all_labels  # Trainer itself multiplies by the world size
        passes = self.sampler.passes if transformers.divides_loss(trainer, all_labels is not None) else 1
        return compute(model, inputs, *args, **kwargs) * factor * passes

    # The events. Each gets the call that tells Trainer's callbacks.

    def _on_train_begin(self, tell: Callable[[], Any]) -> None:
        trainer, session = self.trainer, self.session
        note, has_stopped = transformers.restore_callbacks(trainer) if self._restored else ({}, False)
        session.check_same_training(note.get("place", ""))
        vars(trainer.control).update(note.get("due", {}))
        self._has_ended_epoch = note.get("has_ended_epoch", True)
        # A new job may go on after an early stop, or with more steps.
        has_stopped = has_stopped and bool(session.job) and note.get("job") == session.job
        must_stop = trainer.control.should_training_stop = has_stopped or transformers.is_at_last_step(trainer)
        if self._is_sharded:
            session.keep(trainer.model, None, {})
        else:
            extra = {"scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler or {}}
            session.keep(trainer.model_wrapped, trainer.optimizer, extra)
        session.begin(trainer.state.global_step)
        tell()
        trainer.control.should_training_stop |= must_stop
        if self._restored:
            self._finish_restored_tail()
        if trainer.control.should_training_stop:
            self._finish()

    def _finish_restored_tail(self) -> None:
        trainer = self.trainer
        transformers.log_save_evaluate(trainer, *self._arguments, self._run_tail)
        if self._is_epoch_over() and not self._has_ended_epoch:
            trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            transformers.log_save_evaluate(trainer, *self._arguments, self._run_tail)

    def _is_epoch_over(self) -> bool:
        control, step = self.trainer.control, self.trainer.state.global_step
        return control.should_epoch_stop or control.should_training_stop or not self.sampler.position_of(step).offset

    def _on_epoch_begin(self, tell: Callable[[], Any]) -> None:
        """Trainer itself skips the batches that it has done. One that resumes at its end would take one more step."""
        epoch, args = self.sampler.position_of(self.trainer.state.global_step).epoch, self.trainer.args
        offset = self.sampler.steps_per_epoch * self.sampler.global_batch if self._is_over else 0
        self.sampler.seek(Position(epoch, offset), args.process_index, args.world_size)
        if not self._is_over:
            tell()

    def _on_step_begin(self, tell: Callable[[], Any]) -> None:
        self._shares = self.sampler.shares(self.sampler.position_of(self.trainer.state.global_step))
        self._has_ended_epoch = False
        tell()

    def _on_pre_optimizer_step(self, tell: Callable[[], Any]) -> None:
        tell()
        self.session.before_update(None)

    def _on_epoch_end(self, tell: Callable[[], Any]) -> None:
        if not self._is_over:
            tell()
            self._has_ended_epoch = True

    def _do_tail(self, run: Callable[[], None]) -> None:
        """Trainer logs, evaluates and saves after each step, and again after each epoch."""
        session = self.session
        if self._is_over:
            return
        if session.step < self.trainer.state.global_step:
            session.count_step(is_marked_next=True)
            session.mark()
        self._run_tail(run)
        if self._has_ended_epoch and self.trainer.control.should_training_stop:
            self._finish()
        elif self._has_ended_epoch or not self._is_epoch_over():
            session.end_step()

    def _run_tail(self, run: Callable[[], None]) -> None:
        trainer, session = self.trainer, self.session
        is_due = any(getattr(trainer.control, name) for name in ("should_log", "should_evaluate", "should_save"))
        is_of_all = self._has_ended_epoch or transformers.is_due_on_all_ranks(trainer)
        with transformers.noting_saves(trainer, self._note(is_saving=True)) as saves:
            run()
        if is_due or is_of_all:
            session.mark(together=is_of_all)
        for path in saves:  # a resume needs more than the model
            session.save(is_of_all) if trainer.args.save_only_model else session.on_own_save(path)

    def _finish(self) -> None:
        """Before Trainer loads its best model."""
        self._is_over = True
        if transformers.deletes_last_checkpoint(self.trainer):
            self.session.save()
        self.session.finish()
