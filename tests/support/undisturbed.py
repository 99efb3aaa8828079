"""What the scripts with short epochs must come to, worked out in one process with plain PyTorch."""

import copy
import importlib
import itertools
import sys
import unittest.mock

import safetensors.torch
import torch

from tests.scripts import control
from tests.support.reference import global_batches

with unittest.mock.patch.dict(sys.modules, control=control):  # the name by which the scripts import it
    finite = importlib.import_module("tests.scripts.finite")

TOLERANCE = 1e-10


def _batches(steps, seed=0):
    data = finite.make_data(seed)
    return (data[batch] for batch in itertools.islice(global_batches(data, finite.GLOBAL_BATCH), steps))


def _update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def models(steps, fold=0, schedule_every=finite.STEPS_PER_EPOCH):
    """The model after each step, by the step's number. The Trainers' schedule moves with every step."""
    (model, optimizer, scheduler), found = finite.make_training(fold), {}
    for step, batch in enumerate(_batches(steps, fold), start=1):
        _update(optimizer, finite.loss_of(model, *batch))
        if step % schedule_every == 0:
            scheduler.step()
        found[step] = copy.deepcopy(model)
    return found


def gan_weights(steps):
    (generator, generator_optimizer, _), (critic, critic_optimizer, _) = map(finite.make_training, (0, 1))
    for noise, real in _batches(steps):
        _update(critic_optimizer, finite.critic_loss(generator, critic, noise, real))
        _update(generator_optimizer, finite.generator_loss(generator, critic, noise))
    return [generator.state_dict(), critic.state_dict()]


def exported(job, fold=0):
    return torch.load(job.folder / f"weights-{fold}.pt")


def trainer_save(job, framework, step):
    return job.folder / (f"saves/checkpoint-{step}" if framework == "transformers" else f"models/step={step}.ckpt")


def weights_in(path):
    if path.is_dir():
        weights = safetensors.torch.load_file(path / "model.safetensors")
    else:
        weights = torch.load(path)["state_dict"]
    return {name.removeprefix("layers."): weight for name, weight in weights.items()}


def assert_same(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=0, atol=TOLERANCE)


def evaluated_steps(job, models):
    """Those at which rank 0 finished an evaluation of the right weights."""
    lines = [line for line in job.lines("evaluated", rank=0) if line["step"] in models]
    return {line["step"] for line in lines if abs(line["checksum"] - finite.checksum(models[line["step"]])) < 1e-8}


def finished_steps(job, **fields):
    """A step that was finished in two rounds shows twice."""
    return sorted(step for step, _ in {(line["step"], line["group"]) for line in job.lines("step", **fields)})
