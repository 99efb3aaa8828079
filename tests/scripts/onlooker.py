"""Records a Trainer in a program that the tests do not change. They install this file as `sitecustomize`.

Or they run it, with the program and its arguments.
"""

import functools
import importlib.util
import runpy
import sys
import zlib


def numbers_of(batch):
    """One for each sequence, also where packing has joined several."""
    rows, positions, masks = batch["input_ids"].tolist(), batch.get("position_ids"), batch.get("attention_mask")
    if positions is not None and positions.ndim == 2:
        sequences = []
        for row, places in zip(rows, positions.tolist()):
            starts = [index for index, place in enumerate(places) if not place]
            sequences += [row[start:stop] for start, stop in zip(starts, [*starts[1:], None])]
    else:
        sequences = [[token for token, is_real in zip(row, mask) if is_real] for row, mask in zip(rows, masks.tolist())]
    return [zlib.crc32(repr(sequence).encode()) for sequence in sequences if len(sequence) > 1]


class _Late:
    """A fork server leaves out a library whose import loads one of the script's own modules."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        return getattr(importlib.import_module(self._name), attribute)


def watch(module):
    recording, control = _Late("recording"), _Late("control")

    class Recorder(module.TrainerCallback):
        def on_optimizer_step(self, args, state, control, optimizer, **_):
            recording.record_step(state.global_step + 1, optimizer.param_groups[0]["lr"])

        def on_evaluate(self, args, state, control, metrics, **_):
            recording.record_evaluation(state.global_step, {"loss": metrics["eval_loss"]})

        def on_train_end(self, args, state, control, model, **_):
            weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
            logged = [[line["step"], line["loss"]] for line in state.log_history if "loss" in line]
            # Under SFT, TRL counts padding too, and drops some ranks' counts at the end of an epoch.
            logged += [line["num_tokens"] for line in state.log_history if "rewards/chosen" in line]
            best = (state.best_model_checkpoint or "").rpartition("/")[2]
            recording.record_end(weights, step=state.global_step, best=best, logged=logged)

    @functools.wraps(make := module.Trainer.__init__)
    def init(trainer, *args, **named):
        make(trainer, *args, **named)
        trainer.add_callback(Recorder())
        compute, generate = trainer.compute_loss, getattr(trainer, "_generate_and_score_completions", None)

        def compute_loss(model, inputs, *args, **named):
            if not model.training:
                return compute(model, inputs, *args, **named)
            samples = numbers_of(inputs)
            return recording.record_batch(
                trainer.state.global_step + 1, samples, compute(model, inputs, *args, **named)
            )

        def generate_and_score(rows):
            control.pass_gate(step := trainer.state.global_step + 1)
            control.log("batch", step=step, used=[row["prompt"] for row in rows], **recording.where())
            return generate(rows)

        if generate:
            trainer._generate_and_score_completions = generate_and_score
        else:
            trainer.compute_loss = compute_loss

    module.Trainer.__init__ = init


class AfterTrainer:
    """It lets any other finder have its turn first."""

    @classmethod
    def find_spec(cls, name, path, target=None):
        if name != "transformers.trainer":
            return None
        sys.meta_path.remove(cls)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), watch(module))
        return spec


if __name__ == "__main__":
    watch(importlib.import_module("transformers.trainer"))
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
else:
    sys.meta_path.insert(0, AfterTrainer)
