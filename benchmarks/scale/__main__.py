"""Measures the operator and the coordinator at two sizes. docs/benchmarks.md has the method."""

import argparse

from benchmarks.scale import at_rest, creation, rounds
from tests.support.cluster import Cluster

BENCHMARKS = {"creation": creation.run, "rounds": rounds.run, "at-rest": at_rest.run, "neighbour": creation.neighbour}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
parser.add_argument("--sizes", nargs="+", type=int, default=[100, 1000])
args = parser.parse_args()
for name in args.only:
    print(f"\n## {name}\n", flush=True)
    BENCHMARKS[name](Cluster(), args.sizes)
