"""Learn scikit-learn's handwritten digits with Lightning. One line makes it elastic."""

import argparse
import time

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import elasticjob

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--step-seconds", type=float, default=0.05, help="slows this tiny model down, for watching")
args = parser.parse_args()


class Digits(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        time.sleep(args.step_seconds)
        if (self.global_step + 1) % 10 == 0:
            self.print(f"step {self.global_step + 1} world {self.trainer.world_size}")

    def configure_optimizers(self) -> dict[str, object]:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


lightning.seed_everything(0)
digits = load_digits()
data = TensorDataset(torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target))
trainer = lightning.Trainer(
    strategy="ddp", max_epochs=args.epochs, logger=False, enable_checkpointing=False, enable_progress_bar=False
)
elasticjob.attach(trainer, global_batch=100)
trainer.fit(Digits(), DataLoader(data, batch_size=32, shuffle=True))
