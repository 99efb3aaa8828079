"""What a run must come to, worked out in one process with plain PyTorch."""

import itertools

import torch

from elasticjob import Sampler
from elasticjob.training.sampler import Position
from tests.scripts.control import make_data, make_training


def global_batches(samples, size, seed=0):
    sampler = Sampler(samples, size, seed=seed)
    for epoch in itertools.count():
        sampler.seek(Position(epoch), 0, 1)
        yield from sampler


def weights_after(steps):
    """Of tests/scripts/learn.py."""
    (model, optimizer, scheduler), data = make_training(), make_data()
    for batch in itertools.islice(global_batches(data, 25), steps):
        _, inputs, targets = data[batch]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        scheduler.step()
    return model.state_dict()
