"""Learn scikit-learn's handwritten digits with FSDP2. Each rank saves its shards, and any number can resume."""

import argparse
import os
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import elasticjob

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--step-seconds", type=float, default=0.05, help="slows this tiny model down, for watching")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))

digits = load_digits()
data = TensorDataset(torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target))
loader = DataLoader(data, batch_sampler=elasticjob.Sampler(data, global_batch=100, micro_batch=32))

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10))
for module in (model[0], model[2], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

run = elasticjob.Run(model, optimizer)
for step in run.steps(loader, until=args.steps):
    for batch, targets in step:
        step.backward(nn.functional.cross_entropy(model(batch.to(device)), targets.to(device)))
    time.sleep(args.step_seconds)
    if step.commit():
        optimizer.step()
        if run.rank == 0 and step.number % 10 == 0:
            print(f"step {step.number} world {run.world_size} loss {step.loss:.3f}")
dist.destroy_process_group()
