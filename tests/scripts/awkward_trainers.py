"""Usage: awkward_trainers.py CASE   Trainers of six steps that work without ElasticJob, in unusual ways."""

import copy
import pickle
import sys

import lightning
import numpy
import torch
import transformers
from control import FOLDER, is_stopping_before, log, pass_gate
from recording import record_step
from torch.utils.data import DataLoader

CASE = sys.argv.pop()
torch.manual_seed(0)
rows = torch.randn(6, 2)


def loss_of(layer, batch, step):
    pass_gate(step)
    record_step(step, 0)
    return layer(batch).square().mean()


class TableSchedule(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.table = numpy.linspace(0.1, 0, 9)
        super().__init__(optimizer)

    def get_lr(self):
        return [float(self.table[self.last_epoch])]


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.unused = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return loss_of(self.layer, batch, self.global_step + 1)

    def on_train_epoch_end(self):
        self.score = 1.0

    def on_save_checkpoint(self, checkpoint):
        if CASE == "late-hook":
            checkpoint["score"] = self.score

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters())
        return [optimizer], [{"scheduler": TableSchedule(optimizer), "interval": "step"}] * (CASE == "array")


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(rows)


class Average(lightning.Callback):
    def on_train_start(self, trainer, module):
        self.weight = module.layer.weight.detach().clone()

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        self.weight = state["weight"]


def with_lightning():
    trainer = lightning.Trainer(max_epochs=1, default_root_dir=FOLDER, callbacks=[Average()] * (CASE == "late-state"))
    if CASE == "cli":
        from lightning.pytorch.cli import SaveConfigCallback

        class Parser:
            def save(self, config, path, overwrite, **_):
                assert overwrite or not FOLDER.joinpath(path).exists()
                FOLDER.joinpath(path).write_text("")

        trainer.callbacks.append(SaveConfigCallback(Parser(), None))
    if CASE == "copied":
        trainer = copy.deepcopy(trainer)
    trainer.fit(Module(), data := Data())
    assert trainer.global_step == 6
    assert pickle.loads(pickle.dumps(copy.deepcopy(data))).trainer.world_size == 1


def with_transformers():
    class Model(torch.nn.Linear):
        def forward(self, inputs, labels=None):
            step = trainer.state.global_step + 1
            loss = loss_of(super().forward, inputs, step) if self.training else inputs.mean()
            return {"loss": loss, "logits": inputs}

    class Saver(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            (FOLDER / "saves/checkpoint-100").mkdir(exist_ok=True)
            control.should_save = is_stopping_before(state.global_step + 1)

    settings = {"num_train_epochs": 1, "per_device_train_batch_size": 1, "save_strategy": "no", "report_to": []}
    arguments = transformers.TrainingArguments(str(FOLDER / "saves"), eval_strategy="epoch", use_cpu=True, **settings)
    samples = [{"inputs": row, "labels": row} for row in rows]
    options = {"compute_metrics": lambda _: {"of_classes": numpy.ones(2)}, "callbacks": [Saver]}
    trainer = transformers.Trainer(Model(2, 1), arguments, train_dataset=samples, eval_dataset=samples, **options)
    transformers.integrations.hp_params = dict  # so that a dict can stand for Optuna's trial
    trainer.train(trial={} if CASE == "search" else None)
    assert not list(FOLDER.glob("saves/damaged-*"))


(with_transformers if CASE in ("own-checkpoints", "search") else with_lightning)()
log("end")
