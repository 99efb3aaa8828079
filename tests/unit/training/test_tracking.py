"""`run.track` in one process, with no agent."""

import contextlib
import itertools
import random

import numpy
import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

import elasticjob
from elasticjob.training.group.process_group import ProcessGroup
from elasticjob.training.group.votes import Vote, Votes
from tests.scripts.control import make_data
from tests.support.commands import as_a_new_process


class Interrupted(Exception):
    pass


def train(folder, stop_after=None, loads_own=None):
    """With dropout, shuffling, accumulation, and numbers from every generator."""
    as_a_new_process()
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 16), torch.nn.Dropout(), torch.nn.Linear(16, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loader = DataLoader(make_data(24), 4, shuffle=True)
    run = elasticjob.Run(model, optimizer, extra={"scheduler": scheduler}, checkpoint_dir=folder, save_every=1)
    if loads_own:
        model.load_state_dict(loads_own)
    batches = 0
    with contextlib.suppress(Interrupted):
        for _ in run.track(range(3)):
            for _, inputs, targets in run.track(loader):
                if run.step == stop_after:
                    run._session._stores.wait()
                    run.save()
                    run._session._stores.wait()
                    raise Interrupted
                noise = random.random() + numpy.random.rand()
                torch.nn.functional.mse_loss(model(inputs + noise), targets).backward()
                if (batches := batches + 1) % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            scheduler.step()
    return model.state_dict(), batches


@pytest.mark.parametrize("steps", range(1, 9))
def test_a_run_that_is_resumed_goes_on_bit_for_bit(tmp_path, steps):
    whole, batches = train(tmp_path / "whole")
    older, _ = train(tmp_path / "older", stop_after=0)
    _, before = train(tmp_path / "parts", stop_after=steps)
    resumed, after = train(tmp_path / "parts", loads_own=older)
    assert (before, before + after) == (2 * steps, batches)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_a_run_that_has_finished_trains_no_more(tmp_path):
    whole, _ = train(tmp_path)
    again, batches = train(tmp_path)
    assert batches == 0
    torch.testing.assert_close(again, whole, rtol=0, atol=0)


def test_the_two_kinds_of_loop_do_not_mix():
    model = torch.nn.Linear(1, 1)
    run = elasticjob.Run(model, torch.optim.SGD(model.parameters(), lr=1))
    assert len(run.track(range(7))) == 7
    with pytest.raises(RuntimeError, match="but not both"):
        run.steps(elasticjob.Sampler(4, 2))


@pytest.mark.parametrize(("may_skip", "expected"), [(True, [0, 1, 2, 10, 18]), (False, list(range(21)))])
def test_quick_steps_that_ddp_keeps_together_share_a_vote(may_skip, expected):
    votes, voted = Votes(), []
    for step in range(21):
        votes.begin(ProcessGroup(), drain=True, copy=False, save=False)
        voted += [step] * (votes.result(may_skip) == Vote(drain=1))
    assert voted == expected


def counted(folder, around, stop_at=None):
    """The counts and the items that a new process sees."""
    as_a_new_process()
    model, seen = torch.nn.Linear(1, 1), []
    run = elasticjob.Run(model, optimizer := torch.optim.SGD(model.parameters()), checkpoint_dir=folder, save_every=1)
    with contextlib.suppress(Interrupted):
        for count, item in around(run):
            run._session._stores.wait()
            if len(seen) == stop_at:
                raise Interrupted
            seen.append((count, int(item)))
            optimizer.step()
    return seen


@pytest.mark.parametrize(
    "around",
    [
        lambda run: enumerate(run.track(range(10, 16)), 1),
        lambda run: enumerate(run.track([10, 11, 12, 13, 14, 15]), start=run.step + 1),
        lambda run: enumerate(tqdm(run.track(DataLoader(range(10, 16)))), 1),
        lambda run: enumerate(run.track(tqdm(range(10, 16))), 1),
        lambda run: enumerate(map(int, run.track(DataLoader(range(10, 16)))), 1),
    ],
)
def test_enumerate_counts_on_after_a_resume(tmp_path, around):
    seen = [pair for stop_at in (2, 1, None) for pair in counted(tmp_path, around, stop_at)]
    assert seen == list(enumerate(range(10, 16), 1))


def test_a_wrapper_that_takes_the_tracked_items_is_named_before_the_first_step(tmp_path, monkeypatch, capsys):
    def read_ahead(items):
        yield from itertools.pairwise(items)

    monkeypatch.setenv("ELASTICJOB_RUN_ID", "job")
    counted(tmp_path, lambda run: read_ahead(run.track(range(3))))
    assert "read_ahead takes the items of run.track" in capsys.readouterr().err
