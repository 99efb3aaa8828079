"""At any size and from any resize point, each step has the samples that plain torchrun gives it."""

import collections
import math

import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from elasticjob.training.data import dealing, sources
from elasticjob.training.data.dealing import Layout
from elasticjob.training.data.dealt_loader import Deal, DealtLoader
from elasticjob.training.data.order import Order
from elasticjob.training.data.sources import Source
from elasticjob.training.group.process_group import ProcessGroup
from elasticjob.upstream import accelerate

layouts = st.builds(Layout, st.integers(1, 4), st.integers(1, 6), st.integers(1, 3))
SAMPLERS = {
    "sequential": lambda size: data.SequentialSampler(range(size)),
    "random": lambda size: data.RandomSampler(range(size)),
    "weighted": lambda size: data.WeightedRandomSampler(range(1, size + 1), size),
    "subset": lambda size: data.SubsetRandomSampler(range(0, 2 * size, 2), torch.Generator().manual_seed(3)),
    "repeated": lambda size: [number // 2 for number in range(size)],
}


def of_accelerate(kind, size, layout, drop_last):
    """Each starting rank's batches, and a function that makes our source as a new process would."""

    def batches():
        torch.manual_seed(0)
        return data.BatchSampler(SAMPLERS[kind](size), layout.batch, drop_last)

    def source(rank, world):
        inner = batches()
        length = accelerate.count_turns(inner, layout.ranks)
        return Source(inner, inner, lambda: accelerate.turns(inner, layout.ranks), length, is_even=True)

    def of_rank(rank):
        own = BatchSamplerShard(batches(), layout.ranks, rank) if layout.ranks > 1 else batches()
        return [batch.tolist() for batch in data.DataLoader(range(200), batch_sampler=own)]

    return list(map(of_rank, range(layout.ranks))), source


def of_distributed_sampler(kind, size, layout, drop_last):
    def loader(rank, world):
        sampler = data.DistributedSampler(range(size), world, rank, shuffle=kind != "sequential", drop_last=drop_last)
        return data.DataLoader(range(size), layout.batch, sampler=sampler, drop_last=drop_last)

    plain = [list(loader(rank, layout.ranks).batch_sampler) for rank in range(layout.ranks)]
    return plain, lambda rank, world: sources.source_of(loader(rank, world), layout, rank, world)


def steps_of(source, layout, deal, record, done):
    """One rank's passes in each step after so many turns, and the record after each."""
    order = Order(source, layout.ranks, ProcessGroup(), is_dealt=True)
    torch.manual_seed(done)  # a new process has drawn other numbers
    assert order.resume(record, done, is_over=False)
    loader = DealtLoader(data.DataLoader(range(200)), source, order.turns, deal, lambda: True)
    turns = enumerate(loader, done + 1)
    return [(loader.passes, order.record(turn), turn) for turn, _ in turns if loader.passes]


@pytest.mark.parametrize("divided", [of_accelerate, of_distributed_sampler])
@given(
    st.sampled_from(list(SAMPLERS)),
    st.integers(1, 60),
    layouts,
    st.booleans(),
    st.lists(st.tuples(st.integers(1, 7), st.integers(1, 3), st.booleans()), min_size=1, max_size=4),
)
def test_no_sample_is_lost_repeated_or_moved(divided, kind, size, layout, drop_last, rounds):
    plain, source = divided(kind, size, layout, drop_last)
    expected = [
        collections.Counter(
            sample for batches in plain for batch in batches[first : first + layout.accumulation] for sample in batch
        )
        for first in range(0, len(plain[0]), layout.accumulation)
    ]
    found, record, done = [], {}, 0
    for world, steps, may_split in [*rounds, (2, 100, False)]:
        most = dealing.most_parts(layout.batch, 1) if may_split else 1
        parts = dealing.parts_for(layout.ranks * layout.accumulation, layout.batch, most, world)
        deals = [Deal(rank, world, layout.accumulation, parts) for rank in range(world)]
        of_ranks = [steps_of(source(deal.rank, world), layout, deal, record, done)[:steps] for deal in deals]
        for step in zip(*of_ranks, strict=True):
            passes = list(zip(*(each for each, _, _ in step), strict=True))
            assert all(len({len(each.batch) for each in one}) == 1 for one in passes), "ranks gather per sample"
            real = [each for one in passes for each in one if each.piece.weight]
            found.append(collections.Counter(sample for each in real for sample in each.batch.tolist()))
            assert math.isclose(sum(each.piece.weight for each in real), (step[0][2] - done) * layout.ranks)
            _, record, done = step[-1]
    assert found == expected


@given(layouts, st.integers(1, 100))
def test_a_global_batch_is_kept_and_no_micro_batch_grows(own, global_batch):
    layout = dealing.choose_layout(own, None, global_batch, None)
    assert layout.global_batch == global_batch
    assert layout.batch <= own.batch
    assert dealing.choose_layout(own, None, own.global_batch, None) == own


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        (Layout(3, 8, 2), Layout(2, 8, 2)),
        (Layout(3, 32 // 3 // 2, 2), Layout(2, 8, 2)),  # the script divides its own global batch
        (Layout(3, 8, 4 // 3), Layout(2, 8, 2)),
        (Layout(2, 4, 4), Layout(2, 4, 4)),  # the user has made room in memory
        (Layout(1, 4, 4), Layout(2, 4, 4)),
    ],
)
def test_the_saved_layout_stays_unless_the_user_has_changed_the_batch(own, expected):
    assert dealing.choose_layout(own, Layout(2, 8, 2), None, None) == expected
