"""Drives the cursors of a tracked loop as the ranks of several rounds would."""

import collections
import itertools
import random

from elasticjob.training.agent_link import AgentLink
from elasticjob.training.data import cursor_for
from elasticjob.training.data.cursor import Reader
from elasticjob.training.group.process_group import ProcessGroup

SAMPLES = 61


class AlikeRanks(ProcessGroup):
    def gather(self, *numbers):
        return [list(numbers)] * self.world_size


def one_epoch(make, seed):
    """Through rounds of random sizes and lengths. Returns how often each sample counted, and the warnings."""
    rng, link, position, used = random.Random(seed), AgentLink(None), None, collections.Counter()
    world = 0
    while True:
        before, world, steps = world, rng.randint(1, 4), rng.randint(1, 3)
        for rank in range(world):
            cursor, taken = cursor_for(make(rank, world)), 0
            for batch in itertools.islice(
                cursor.open(position, Reader(AlikeRanks(rank, world), link.warn_once, world == before)), steps
            ):
                taken += 1
                used.update((batch["n"] if isinstance(batch, dict) else batch).tolist() * bool(cursor.weight))
        position = cursor.position()
        if taken < steps:
            return used, link
