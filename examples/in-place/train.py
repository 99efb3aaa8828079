"""Learn scikit-learn's handwritten digits with the training library. It also runs under plain torchrun or python."""

import argparse
import time

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import elasticjob

HELD_OUT = 300

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=40)
parser.add_argument("--step-seconds", type=float, default=0.05, help="slows this tiny model down, for watching")
args = parser.parse_args()

digits = load_digits()
images, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
data = TensorDataset(images[:-HELD_OUT], labels[:-HELD_OUT])
loader = DataLoader(data, batch_sampler=elasticjob.Sampler(data, global_batch=100, micro_batch=32))

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)

run = elasticjob.Run(model, optimizer)
for step in run.steps(loader, epochs=args.epochs):
    for batch, targets in step:
        step.backward(nn.functional.cross_entropy(model(batch), targets))
    time.sleep(args.step_seconds)
    if step.commit():
        optimizer.step()
        if run.rank == 0 and step.number % 10 == 0:
            print(f"step {step.number} world {run.world_size} loss {step.loss:.3f}")

with torch.no_grad():
    accuracy = (model(images[-HELD_OUT:]).argmax(1) == labels[-HELD_OUT:]).float().mean()
print(f"accuracy on {HELD_OUT} unseen digits: {accuracy:.3f}")
