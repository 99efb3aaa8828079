"""Fits a line with DDP, as a script written for SLURM would: all that it knows of its place comes from srun."""

import os
import subprocess

import torch
import torch.distributed as dist

rank, world_size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
hosts = subprocess.check_output(["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]], text=True).split()
port = 20000 + int(os.environ["SLURM_JOB_ID"]) % 10000
dist.init_process_group("gloo", init_method=f"tcp://{hosts[0]}:{port}", rank=rank, world_size=world_size)
print(f"task {rank} of {world_size} is task {os.environ['SLURM_LOCALID']} of node {os.environ['SLURM_NODEID']}")

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(100):
    inputs = torch.randn(16, 1)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), 3 * inputs + 1).backward()
    optimizer.step()
print(f"slope {model.module.weight.item():.2f}")
dist.destroy_process_group()
