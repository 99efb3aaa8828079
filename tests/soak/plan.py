"""Which faults each job meets, from the weights on the command line."""

import argparse


def weighted(text):
    """Reads NAME or NAME=WEIGHT."""
    name, _, weight = text.partition("=")
    if not 0 <= float(weight or 1) < float("inf"):
        raise argparse.ArgumentTypeError(f"the weight of {name} must be 0 or more")
    return name, float(weight or 1)


def divide(total, weights):
    """Into whole numbers that add up to the total."""
    counts = {name: 0 for name, weight in weights.items() if weight}
    for _ in range(total):
        counts[max(counts, key=lambda name: weights[name] / (2 * counts[name] + 1))] += 1
    return counts


def weights_of_kinds(job, kinds, changes):
    """Each change names [JOB:]KIND, where KIND may be `all`. A later one wins."""
    weights = dict.fromkeys(kinds, 1.0)
    for name, weight in changes:
        for_job, _, changed = name.rpartition(":")
        if for_job in ("", job):
            weights |= {kind: weight for kind in kinds if changed in (kind, "all")}
    return weights


def make_plan(count, weights, chance):
    """The kinds are shuffled first too, so that a short plan does not always leave out the same ones."""
    counts = divide(count, dict(chance.sample(sorted(weights.items()), len(weights))))
    return chance.sample([kind for kind, times in counts.items() for _ in range(times)], count)
