"""Trainers that know nothing of ElasticJob, with work due after a step: evaluations, saves and the ends of epochs."""

import importlib
import os
import time
from pathlib import Path

import finite
import torch
from control import FOLDER, log, obey, rank
from torch.utils.data import DataLoader

parser = finite.make_parser()
parser.add_argument("framework", choices=["transformers", "lightning"])
parser.add_argument("--every", type=int, default=2, help="the steps between two evaluations, each with a save")
args = parser.parse_args()

importlib.import_module(args.framework)  # Lightning is not preloaded if it is imported after the seed is set
layers, optimizer, scheduler = finite.make_training()
data = finite.make_data()


def reach(moment, step):
    obey(moment, {**globals(), "step": step})


def end_step(step):
    finite.log_step(step, int(os.environ["WORLD_SIZE"]))
    return finite.is_last(step)


def score_at(step):
    return -float(abs(step - finite.BEST_STEP))


def with_transformers():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = layers

        def forward(self, inputs, labels):
            step = trainer.state.global_step
            if self.training:
                reach("step", step + 1)
                time.sleep(args.step_seconds)
            else:
                reach("evaluation", step)
            return {"loss": finite.loss_of(self.layers, inputs, labels), "logits": inputs}

    class SteeredTrainer(Trainer):
        def save_model(self, *arguments, **options):
            super().save_model(*arguments, **options)
            reach("save", self.state.global_step)

    class Reports(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= end_step(state.global_step)

        def on_evaluate(self, args, state, control, **_):
            log("evaluated", step=state.global_step, checksum=finite.checksum(layers))

        def on_save(self, args, state, control, **_):
            log("saved", step=state.global_step)

        def on_epoch_end(self, args, state, control, **_):
            reach("epoch_end", state.global_step)
            log("epoch_end", step=state.global_step)

    settings = TrainingArguments(
        str(FOLDER / "saves"),
        num_train_epochs=args.epochs,
        per_device_train_batch_size=finite.GLOBAL_BATCH // 2,
        eval_strategy="steps",
        eval_steps=args.every,
        save_steps=args.every,
        metric_for_best_model="score",
        max_grad_norm=0,
        seed=0,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    samples = [{"inputs": inputs, "labels": labels} for inputs, labels in data]
    trainer = SteeredTrainer(
        Model(),
        settings,
        train_dataset=samples,
        eval_dataset=samples[: finite.GLOBAL_BATCH],
        compute_metrics=lambda _: {"score": score_at(trainer.state.global_step)},
        optimizers=(optimizer, scheduler),
        callbacks=[Reports],
    )
    trainer.train()
    return trainer.state.best_model_checkpoint


def with_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.io import TorchCheckpointIO

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = layers

        def training_step(self, batch):
            reach("step", self.global_step + 1)
            time.sleep(args.step_seconds)
            return finite.loss_of(self.layers, *batch)

        def on_train_batch_end(self, *_):
            self.trainer.should_stop = end_step(self.global_step)

        def validation_step(self, batch):
            reach("evaluation", self.global_step)
            self.log("score", score_at(self.global_step), sync_dist=True)

        def on_validation_end(self):
            log("evaluated", step=self.global_step, checksum=finite.checksum(layers))

        def on_train_epoch_end(self):
            reach("epoch_end", self.global_step)
            log("epoch_end", step=self.global_step)

        def configure_optimizers(self):
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    class SteeredDisk(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            if is_own := Path(path).parent == FOLDER / "models":
                reach("save", checkpoint["global_step"])
            super().save_checkpoint(checkpoint, path, storage_options)
            if is_own:
                log("saved", step=checkpoint["global_step"])

    lightning.seed_everything(0)
    models = ModelCheckpoint(
        FOLDER / "models", "{step}", monitor="score", mode="max", save_top_k=-1, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        max_epochs=args.epochs,
        val_check_interval=args.every / finite.STEPS_PER_EPOCH,
        num_sanity_val_steps=0,
        precision="64-true",
        callbacks=[models],
        plugins=[SteeredDisk()],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = DataLoader(data, batch_size=finite.GLOBAL_BATCH, shuffle=True)
    trainer.fit(Model(), loader, DataLoader(data, batch_size=finite.SAMPLES))
    return models.best_model_path


obey("start", globals())
log("start", pid=os.getpid())
best = globals()[f"with_{args.framework}"]()
if rank() == 0:
    torch.save(layers.state_dict(), FOLDER / "weights-0.pt")
log("end", best=best)
