"""Usage: steady_trainer.py FRAMEWORK   Steps of 50 ms under an unchanged Trainer. Logs their mean length."""

import sys
import time

import torch
from control import FOLDER, log, make_data, make_model
from torch.nn.functional import mse_loss

WARM_UP, STEPS = 10, 200
layers, data, times = make_model(), make_data(6400), []


def loss_of(inputs, targets):
    times.append(time.perf_counter())
    time.sleep(0.05)
    return mse_loss(layers(inputs), targets)


def with_transformers():
    import transformers

    class Model(torch.nn.Sequential):
        def forward(self, inputs, targets):
            return {"loss": loss_of(inputs, targets)}

    settings = {"max_steps": WARM_UP + STEPS + 1, "per_device_train_batch_size": 32, "use_cpu": True}
    rows = [{"inputs": inputs, "targets": targets} for _, inputs, targets in data]
    arguments = transformers.TrainingArguments(str(FOLDER / "saves"), **settings)
    transformers.Trainer(Model(layers), arguments, train_dataset=rows).train()


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return loss_of(*batch[1:])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.layers = layers
    trainer = lightning.Trainer(strategy="ddp", devices=1, num_nodes=2, max_steps=WARM_UP + STEPS + 1)
    trainer.fit(module, torch.utils.data.DataLoader(data, 32, shuffle=True))


globals()[f"with_{sys.argv[1]}"]()
log("mean", seconds=(times[-1] - times[WARM_UP]) / STEPS)
