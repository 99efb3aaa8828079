"""Trainings whose result is wrong, and some that only look so. As in most scripts, a function holds the model."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
SAVED, NAN = Path(os.environ["ELASTICJOB_CHECKPOINT_DIR"], "last.pt"), float("nan")


class Training:
    def __init__(self, seed=0):
        torch.manual_seed(seed)
        self.module = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
        self.optimizer = torch.optim.SGD(self.module.parameters(), lr=0.01)
        self.step = 0
        torch.manual_seed(100 + rank)

    def run(self, model, steps, scale=1.0, before_step=lambda: None):
        for _ in range(steps):
            self.optimizer.zero_grad()
            (model(torch.randn(8, 8)).square().mean() * scale).backward()
            before_step()
            self.optimizer.step()
            self.step += 1

    def save(self):
        if rank == 0:
            state = {"model": self.module.state_dict(), "optimizer": self.optimizer.state_dict(), "step": self.step}
            SAVED.parent.mkdir(exist_ok=True)
            torch.save(state, SAVED)
        dist.barrier()

    def load(self):
        if SAVED.exists():
            state = torch.load(SAVED)
            self.optimizer.load_state_dict(state["optimizer"])
            self.module.load_state_dict(state["model"])
            self.step = state["step"]


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= world


def nan_in_the_last_step():
    (training := Training()).load()
    model = DistributedDataParallel(training.module)
    if not training.step:
        training.run(model, 20)
        training.save()
        training.run(model, 3)
        training.run(model, 1, scale=NAN)
        training.save()


def never_calls_ddp():
    training = Training()
    model = DistributedDataParallel(training.module)
    training.run(model.module, 30)
    training.save()
    training.load()  # to evaluate, after which the ranks agree


def averages_gradients_from_other_seeds():
    training = Training(seed=rank)
    training.run(training.module, 30, before_step=lambda: average(p.grad for p in training.module.parameters()))


def loads_on_one_rank():
    training = Training()
    model = DistributedDataParallel(training.module)
    Training(seed=1).save()
    if rank == 0:
        training.load()
    while True:
        training.run(model, 1)
        time.sleep(0.05)


def fewer_steps_with_more_ranks():
    (training := Training()).load()
    model = DistributedDataParallel(training.module)
    while training.step < (10**6 if world == 1 else 10):
        training.run(model, 1)
        if training.step == 10:
            training.save()
        time.sleep(0.05)


def exports_after_its_loop():
    (training := Training()).load()
    model = DistributedDataParallel(training.module)
    training.run(model, 15 - training.step)
    training.save()
    while world == 1:
        time.sleep(0.05)


def recovers():
    """Its scaler skips some steps. Later it finds NaN weights, and goes back to its checkpoint."""
    training, scaler = Training(), torch.amp.GradScaler("cpu")
    model = DistributedDataParallel(training.module)
    for scale in [float("inf")] * 10 + [1.0] * 5:
        training.optimizer.zero_grad()
        scaler.scale(model(torch.randn(8, 8)).square().mean() * scale).backward()
        scaler.step(training.optimizer)
        scaler.update()
    training.save()
    training.run(model, 5, scale=NAN)
    training.load()


def local_sgd():
    training = Training()
    model = DistributedDataParallel(training.module)
    for _ in range(3):
        average(p.data for p in model.parameters())
        training.run(model.module, 7)


def own_heads():
    """Each rank has its own seed. The ranks share a trunk, and average only its gradients."""
    training = Training(seed=rank)
    trunk = list(training.module[0].parameters())
    average(p.data for p in trunk)
    training.run(training.module, 30, before_step=lambda: average(p.grad for p in trunk))


def ensemble():
    training = Training(seed=rank)
    training.run(training.module, 30, before_step=lambda: average([torch.ones(1)]))


def tensor_parallel():
    """Each rank holds a part of the weights, and all have the same data."""
    training = Training(seed=rank)
    torch.manual_seed(0)

    def model(batch):
        part = training.module(batch)
        average([whole := part.detach().clone()])
        return part + (whole - part.detach())

    training.run(model, 30)


globals()[sys.argv[1]]()
dist.barrier()
