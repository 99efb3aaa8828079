"""What the scripts with short epochs share. In float64, the order of a sum stays far below one wrong step."""

import argparse
import os

import torch
from control import FOLDER, log

GLOBAL_BATCH, STEPS_PER_EPOCH = 12, 4
SAMPLES = GLOBAL_BATCH * STEPS_PER_EPOCH
BEST_STEP = 6


def make_parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--step-seconds", type=float, default=0)
    return parser


def make_data(seed=0):
    generator = torch.Generator().manual_seed(seed)
    tensors = [torch.randn(SAMPLES, 8, generator=generator, dtype=torch.float64) for _ in range(2)]
    return torch.utils.data.TensorDataset(*tensors)


def make_training(seed=0, wrap=lambda model: model, **options):
    """It learns slowly, so that even a long run does not forget a wrong step."""
    torch.manual_seed(seed)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8)).double())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, **options)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def loss_of(model, inputs, targets):
    return torch.nn.functional.mse_loss(model(inputs), targets)


def critic_loss(generator, critic, noise, real):
    with torch.no_grad():
        fake = generator(noise)
    return loss_of(critic, torch.cat([real, fake]), torch.cat([torch.ones_like(real), torch.zeros_like(fake)]))


def generator_loss(generator, critic, noise):
    """With the critic's weights as constants."""
    weights = {name: weight.detach() for name, weight in critic.named_parameters()}
    return (torch.func.functional_call(critic, weights, generator(noise)) - 1).square().mean()


def checksum(model):
    """Shows which weights an evaluation saw. With sharded weights, call it on every rank."""
    total = sum(weight.detach().sum() for weight in model.parameters())
    return float(total.full_tensor() if hasattr(total, "full_tensor") else total)


def log_step(step, world, **fields):
    log("step", step=step, world=world, group=os.environ["MASTER_PORT"], pid=os.getpid(), **fields)


def is_last(step):
    """A test can end a run before its last epoch."""
    return (last := FOLDER / "last-step").exists() and step >= int(last.read_text())
