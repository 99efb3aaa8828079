"""Where copies of shards go, and how a rank finds the parts that it needs."""

import itertools
import random

import pytest

from elasticjob.training.stores.shard_plan import Box, Place, holders_for_leavers, holders_of_copies, sources


def random_places(rng):
    pods, procs = rng.randint(2, 6), rng.randint(1, 3)
    layouts = rng.choice([procs, pods * procs])  # HSDP, or FSDP2
    nodes, leaving = [rng.randrange(3) for _ in range(pods)], rng.sample(range(pods), rng.randrange(pods))
    return [Place(nodes[r // procs], r // procs, r % layouts, r // procs in leaving) for r in range(pods * procs)]


def test_every_shard_outlives_any_one_node_and_any_leavers():
    for seed in range(300):
        places = random_places(random.Random(seed))
        everything, copies = {place.layout for place in places}, holders_of_copies(places)
        homes = [place.node if len({each.node for each in places}) > 1 else place.pod for place in places]
        for lost in set(homes):
            kept = [rank for rank in range(len(places)) if homes[rank] != lost or homes[copies.get(rank, rank)] != lost]
            assert {places[rank].layout for rank in kept} == everything, seed
        taken = holders_for_leavers(places)
        kept = [place for rank, place in enumerate(places) if not places[taken.get(rank, rank)].is_leaving]
        assert {place.layout for place in kept} == everything, seed


def test_replicas_need_no_copies():
    assert holders_of_copies([Place(rank // 2, rank // 2, rank % 2) for rank in range(4)]) == {}


@pytest.mark.parametrize(("before", "after"), list(itertools.product([1, 2, 5, 13], [1, 3, 13])))
def test_a_new_shard_gets_each_of_its_rows_once(before, after):
    def shard(rank, world, rows=11):
        each = -(-rows // world)
        return Box([min(rows, rank * each), 0], [max(0, min(each, rows - rank * each)), 4])

    held = [(rank, shard(rank % before, before)) for rank in range(2 * before)]
    for rank in range(after):
        wanted = shard(rank, after)
        rows = [row for _, part in sources(wanted, held, rank) for row in range(11)[part.slices(wanted)[0]]]
        assert sorted(rows) == list(range(wanted.sizes[0]))
