"""An ordinary DDP loop over scikit-learn's digits, made elastic with `run.track`. Start it with torchrun."""

import argparse
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import elasticjob

HELD_OUT = 300

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=40)
parser.add_argument("--step-seconds", type=float, default=0.05, help="slows this tiny model down, for watching")
args = parser.parse_args()

dist.init_process_group("gloo")
digits = load_digits()
images, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
data = TensorDataset(images[:-HELD_OUT], labels[:-HELD_OUT])
loader = DataLoader(data, batch_sampler=elasticjob.Sampler(data, global_batch=100))

torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
best = {"accuracy": 0.0}  # in a dict, so that the run can keep it

run = elasticjob.Run(model, optimizer, extra={"scheduler": scheduler, "best": best})
for epoch in run.track(range(args.epochs)):
    for batch, targets in run.track(loader):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), targets).backward()
        optimizer.step()
        time.sleep(args.step_seconds)
    scheduler.step()
    with torch.no_grad():
        accuracy = (model.module(images[-HELD_OUT:]).argmax(1) == labels[-HELD_OUT:]).float().mean().item()
    best["accuracy"] = max(best["accuracy"], accuracy)
    if run.rank == 0:
        print(f"epoch {epoch} world {run.world_size} accuracy {accuracy:.3f}")

print(f"best accuracy on {HELD_OUT} unseen digits: {best['accuracy']:.3f}")
