"""What a run must come to, worked out in one process with plain PyTorch."""

import itertools

import torch

import elasticjob
from elasticjob.training.data.sampler import Position
from tests.scripts.control import make_data, make_training


def global_batches(samples, size, seed=0):
    sampler = elasticjob.Sampler(samples, size, seed=seed)
    for epoch in itertools.count():
        sampler.seek(Position(epoch), 0, 1)
        yield from sampler


def weights_after(steps, width=256):
    """Of tests/scripts/learn.py."""
    return weights_from(itertools.islice(global_batches(make_data(), 25), steps), width)


def weights_from(batches, width=256):
    (model, optimizer, scheduler), data = make_training(width), make_data()
    for batch in batches:
        _, inputs, targets = data[batch]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        scheduler.step()
    return model.state_dict()


def finish(job):
    """Returns the last step."""
    last = max(line["step"] for line in job.lines("step")) + 10
    (job.folder / "partial").write_text(str(last))
    (job.folder / "partial").rename(job.folder / "last-step")
    job.reaches("Succeeded")
    return last


def finish_and_compare(job):
    """Ends a job that runs learn.py, and checks what it has saved against a run that was never resized."""
    last = finish(job)
    saved = elasticjob.load(job.folder / "saves")
    assert saved["step"] == job.status["lastCheckpoint"]["step"] == last
    saved["model"].pop("passes", None)
    torch.testing.assert_close(saved["model"], weights_after(last), rtol=1e-4, atol=1e-5)
    assert len({line["weights"] for line in job.lines("end")}) == 1


def assert_no_step_was_lost(job):
    """Ends the job. Each step was taken in one round only, and the weights are those of an undisturbed run."""
    finish_and_compare(job)
    steps = [step for step, _ in sorted({(line["step"], line["group"]) for line in job.lines("step")})]
    assert steps == list(range(1, len(steps) + 1))
