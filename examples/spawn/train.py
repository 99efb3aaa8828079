"""Fits a line with DDP, in processes that the script starts itself."""

import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

PER_POD = 2


def train(local_rank: int, pod: int, pods: int) -> None:
    dist.init_process_group("gloo", rank=pod * PER_POD + local_rank, world_size=pods * PER_POD)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(100):
        inputs = torch.randn(16, 1)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), 3 * inputs + 1).backward()
        optimizer.step()
    print(f"rank {dist.get_rank()} of {dist.get_world_size()}: slope {model.module.weight.item():.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    mp.spawn(train, args=(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])), nprocs=PER_POD)
