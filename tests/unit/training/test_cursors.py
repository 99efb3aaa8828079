"""A tracked loop returns to its place in the data at any world size."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SubsetRandomSampler

from elasticjob.training.agent_link import AgentLink
from elasticjob.training.data import cursor_for
from elasticjob.training.data.cursor import Reader
from elasticjob.training.group.process_group import ProcessGroup
from tests.support.cursors import SAMPLES, AlikeRanks, one_epoch


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(SAMPLES))


class Resumable(IterableDataset):
    next = 0

    def __iter__(self):
        while self.next < SAMPLES:
            self.next += 1
            yield self.next - 1

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


@pytest.mark.parametrize("seed", range(10))
def test_a_distributed_sampler_repeats_samples_only_to_fill_its_last_batch(seed):
    def make(rank, world):
        sampler = DistributedSampler(range(SAMPLES), world, rank)
        sampler.set_epoch(seed)
        return DataLoader(range(SAMPLES), 3, sampler=sampler)

    used, link = one_epoch(make, seed)
    assert sorted(used) == list(range(SAMPLES))
    assert used.total() < SAMPLES + 4
    assert {note.reason for note in link.state.notes} == {"GlobalBatchChanged"}


def distributed(rank, world):
    return DataLoader(range(SAMPLES), 3, sampler=DistributedSampler(range(SAMPLES), world, rank))


def prepared(rank, world, **order):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(DataLoader(range(SAMPLES), 3, **(order or {"shuffle": True})), None, world, rank)


@pytest.mark.parametrize("world", [1, 2, 3, 4])
@pytest.mark.parametrize("make", [distributed, prepared])
def test_at_the_same_size_the_last_batch_is_filled_as_without_a_restart(make, world):
    for rank in range(world):
        reader = Reader(AlikeRanks(rank, world), print, True)
        torch.manual_seed(0)
        expected = [batch.tolist() for batch in make(rank, world)]
        for stop in (1, 3, len(expected)):
            torch.manual_seed(0)
            cursor = cursor_for(make(rank, world))
            batches = list(itertools.islice(cursor.open(None, reader), stop))
            batches += cursor_for(make(rank, world)).open(cursor.position(), reader)
            assert [batch.tolist() for batch in batches] == expected


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "order",
    [
        dict,
        lambda: {"sampler": SubsetRandomSampler(range(SAMPLES))},
        lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(int(torch.randint(10**9, ())))},
    ],
    ids=["shuffled", "subset", "own-generator"],
)
def test_an_unseeded_loader_of_accelerate_keeps_its_order_at_any_size(order, seed):
    def make(rank, world):
        rounds.extend([] if rank else [world])
        torch.manual_seed(len(rounds))  # the ranks of a round agree, as accelerate makes them do
        return prepared(rank, world, **order())

    rounds = []
    used, _ = one_epoch(make, seed)
    assert sorted(used) == list(range(SAMPLES))
    assert used.total() < SAMPLES + 4 * 3


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("stream", [Resumable, Counting])
def test_a_stream_loses_and_repeats_no_sample(stream, seed, capsys):
    used, _ = one_epoch(lambda rank, world: DataLoader(stream(), 3), seed)
    assert sorted(used.elements()) == list(range(SAMPLES))
    assert ("Counting has no state_dict" in capsys.readouterr().err) == (stream is Counting)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("global_batch", [12, 7])
def test_accelerate_finds_its_place_if_the_batch_size_follows_the_world_size(global_batch, seed):
    from accelerate.data_loader import prepare_data_loader

    def make(rank, world):
        torch.manual_seed(0)
        return prepare_data_loader(DataLoader(range(SAMPLES), global_batch // world, shuffle=True), None, world, rank)

    used, _ = one_epoch(make, seed)
    assert sorted(used) == list(range(SAMPLES))
    assert used.total() < SAMPLES + global_batch


def test_accelerate_opens_a_stored_position_that_counts_batches():
    reader, loader = Reader(AlikeRanks(1, 2), print, True), prepared(1, 2, shuffle=False)
    stored = {"done": 4, "generators": [], "batch": 6, "epoch": 0}
    assert next(cursor_for(loader).open(stored, reader)).tolist() == [15, 16, 17]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("stream", [Resumable, Counting])
def test_a_stream_finds_its_place_if_the_batch_size_follows_the_world_size(stream, seed):
    used, _ = one_epoch(lambda rank, world: DataLoader(stream(), 12 // world), seed)
    assert sorted(used.elements()) == list(range(SAMPLES))


def test_a_range_goes_on_wherever_the_script_begins_it():
    reader = Reader(ProcessGroup(), AgentLink(None).warn_once, True)
    cursor = cursor_for(range(0, 20, 2))
    assert list(itertools.islice(cursor.open(None, reader), 4)) == [0, 2, 4, 6]
    assert list(cursor_for(range(4, 14, 2)).open(cursor.position(), reader)) == [8, 10, 12]
    assert [cursor_for(range(start, 20, 2)).starts_after(cursor.position()) for start in (8, 10)] == [False, True]
    assert next(cursor_for(itertools.count()).open(cursor.position(), reader)) == 8


@pytest.mark.parametrize("prepare", [False, True])
def test_a_later_epoch_of_persistent_workers_keeps_its_order(prepare):
    def make():
        settings = {"shuffle": True, "num_workers": 1, "persistent_workers": True}
        return prepared(0, 1, **settings) if prepare else DataLoader(range(SAMPLES), 3, **settings)

    reader, loader = Reader(ProcessGroup(), print, True), make()
    list(loader)
    cursor = cursor_for(loader)
    batches = cursor.open(None, reader)
    next(batches)
    position, expected = cursor.position(), [batch.tolist() for batch in batches]
    assert [batch.tolist() for batch in cursor_for(make()).open(position, reader)] == expected


def test_a_shuffled_loader_keeps_its_order_and_loads_nothing_twice():
    loaded = []

    def loader():
        return DataLoader(range(SAMPLES), 3, shuffle=True, collate_fn=lambda batch: loaded.append(batch) or batch)

    reader = Reader(ProcessGroup(), AgentLink(None).warn_once, True)
    cursor = cursor_for(loader())
    batches = list(itertools.islice(cursor.open(None, reader), 5))
    torch.rand(1)
    batches += cursor_for(loader()).open(cursor.position(), reader)
    assert batches == loaded
    assert sorted(itertools.chain(*batches)) == list(range(SAMPLES))


@pytest.mark.parametrize("done", range(5))
def test_a_prefetcher_goes_on_after_the_item_that_it_has_given_out(done):
    class Prefetcher:
        def __init__(self):
            self.loader = DataLoader(range(4), sampler=DistributedSampler(range(4), 1, 0, shuffle=False))

        def __len__(self):
            return 4

        def __iter__(self):
            batches = iter(self.loader)
            waiting = next(batches)
            for batch in batches:
                yield waiting
                waiting = batch
            yield waiting

    reader, cursor = Reader(ProcessGroup(), print, True), cursor_for(Prefetcher())
    first = list(itertools.islice(cursor.open(None, reader), done))
    assert list(map(int, [*first, *cursor_for(Prefetcher()).open(cursor.position(), reader)])) == [0, 1, 2, 3]


def test_something_opaque_says_why_it_cannot_be_resized():
    cursor = cursor_for(enumerate("abc"))
    assert "cannot look inside this enumerate" in cursor.why_fixed
    assert list(cursor.open({"done": 2}, Reader(ProcessGroup(), AgentLink(None).warn_once, True))) == [(2, "c")]
