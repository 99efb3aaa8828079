"""Puts jobs of every kind through random faults: on the test cluster in turn, or on loopback side by side."""

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import random
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.common import table
from tests.soak.faults import ClusterFaults, LoopbackFaults, NcclModelFaults
from tests.soak.plan import divide, make_plan, weighted, weights_of_kinds
from tests.soak.run import LONG_PAUSE_SECONDS, Soak, job_settings
from tests.soak.workloads import Epochs, Gan, Gpt, Trainer
from tests.support.cluster import Cluster
from tests.support.commands import SPREAD
from tests.support.job import Job
from tests.support.local_cluster import LocalCluster, LocalJob
from tests.support.nccl import on_nccl_model

# Each job's workload, and its share of the faults. One whose processes are slow to start gets fewer, and begins first.
JOBS = {
    "trainer": (Trainer("transformers"), 0.5),
    "lightning": (Trainer("lightning"), 0.5),
    "restart": (Gpt("Restart"), 0.5),
    "fsdp": (Epochs("--fsdp"), 1),
    "epochs": (Epochs("--ballast-megabytes=4", step_seconds=0.1, large_message=1_000_000), 1.5),
    "epochs-hand-over": (Epochs("--reads-rank", step_seconds=0.1), 1),
    "gan": (Gan(), 1),
    "auto": (Gpt("Auto"), 0.5),
    "auto-library": (Gpt("Auto", "gpt_in_place.py"), 1),
    "auto-track": (Gpt("Auto", "gpt_tracked.py"), 1),
    "in-place": (Gpt("InPlace", "gpt_in_place.py"), 0.5),
    "warm-restart": (Gpt("WarmRestart"), 0.5),
}
CLUSTER_JOBS = [name for name, (workload, _) in JOBS.items() if isinstance(workload, Gpt)]
NCCL_MODEL_JOBS = ["auto-track", "in-place"]  # the hand-over, and resizing in place


def soak_one(name, plan, seed, kind, hang_seconds):
    (workload, _), chance = JOBS[name], random.Random(f"{name} {seed}")
    settings = job_settings(workload, kind)
    if kind is NcclModelFaults:
        settings = on_nccl_model(settings)
    with contextlib.ExitStack() as stack:
        if kind is ClusterFaults:
            job = Job(Cluster(), name, pod=SPREAD, **settings)
        else:
            cluster = LocalCluster(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-"))))
            stack.callback(cluster.close)
            job = LocalJob(cluster, name, **settings)
        workload.prepare(job)
        stack.callback(job.apply().remove)
        return Soak(job, workload, kind(job, chance, hang_seconds), chance).run(plan)


def _row(name, result):
    pauses, ending = list(itertools.chain(*result.pauses.values())) or [0], result.ending
    return {
        "Job": name,
        "Faults": f"{result.faults} ({result.missed} more missed)" if result.missed else result.faults,
        "Hangs": result.hangs,
        "Overlapping worlds": result.overlapping_worlds,
        "Restarts for kills": f"{result.restarts} for {result.kills}",
        "Rounds began by": ", ".join(
            f"{count} {way}" for way, count in collections.Counter(result.starts.values()).most_common() if way
        ),
        "Pause: median (worst)": f"{statistics.median(pauses):.1f} s ({max(pauses):.1f})",
        f"Pauses over {LONG_PAUSE_SECONDS} s": sum(pause > LONG_PAUSE_SECONDS for pause in pauses),
        "Missing evaluations and saves": len(ending.missing) if ending.steps else "not checked",
        "Largest difference in a weight": f"{ending.weight_error:.0e} after {ending.steps} steps",
        "Passed": "yes" if result.has_passed else "NO",
    }


def show(results):
    for result in results.values():
        for finding in result.findings:
            print(finding, end="\n\n")
    rows = [_row(name, result) for name, result in results.items()]
    table(list(rows[0]), [row.values() for row in rows])


def _make_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="in all jobs together")
    parser.add_argument("--seed", type=int, default=0)
    jobs = f"only these, each with that share of the faults: {', '.join(JOBS)}"
    parser.add_argument("--jobs", nargs="+", type=weighted, metavar="JOB[=WEIGHT]", help=jobs)
    kinds = "each kind has the weight 1 unless it is named here, as in: all=0 kill_pod fsdp:kill_at_save=3"
    parser.add_argument("--kinds", nargs="+", type=weighted, default=[], metavar="[JOB:]KIND[=WEIGHT]", help=kinds)
    parser.add_argument("--side-by-side", type=int, default=6, help="how many jobs run at once on loopback")
    parser.add_argument("--hang-seconds", type=float, help="without a return to full size; 90, or 180 on the cluster")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--cluster", action="store_true", help="under tests/cluster/run")
    where.add_argument("--nccl-model", action="store_true", help="on the tests' model of NCCL, whose links fail too")
    return parser


def _plans(args, kind):
    """Each job's faults, in order."""
    usual = NCCL_MODEL_JOBS if args.nccl_model else CLUSTER_JOBS if args.cluster else []
    shares = dict(args.jobs or []) or dict.fromkeys(usual, 1) or {name: share for name, (_, share) in JOBS.items()}
    kinds = {name: kind.kinds(workload.moments) for name, (workload, _) in JOBS.items()}
    known = {"all", *itertools.chain(*kinds.values())}
    if unknown := shares.keys() - JOBS.keys():
        raise ValueError(f"there is no job {min(unknown)}. Choose from {', '.join(JOBS)}")
    for name, _ in args.kinds:
        job, _, changed = name.rpartition(":")
        if changed not in known or job not in ("", *JOBS):
            raise ValueError(f"there is no fault {name}. Choose from {', '.join(sorted(known))}")
    weights = {name: weights_of_kinds(name, kinds[name], args.kinds) for name in shares}
    shares = {name: share for name, share in shares.items() if share and any(weights[name].values())}
    if not shares or args.faults < 1:
        raise ValueError("no job would meet a fault")
    counts = divide(args.faults, shares).items()
    return {name: make_plan(n, weights[name], random.Random(f"plan {name} {args.seed}")) for name, n in counts if n}


def main():
    parser = _make_parser()
    args = parser.parse_args()
    kind = ClusterFaults if args.cluster else NcclModelFaults if args.nccl_model else LoopbackFaults
    try:
        plans = _plans(args, kind)
    except ValueError as error:
        parser.error(str(error))
    work = [(name, plan, args.seed, kind, args.hang_seconds) for name, plan in plans.items()]
    at_once = 1 if args.cluster else min(args.side_by_side, len(work))
    with multiprocessing.get_context("spawn").Pool(at_once, maxtasksperchild=1) as pool:
        results = dict(zip(plans, pool.starmap(soak_one, work, chunksize=1), strict=True))
    show(results)
    sys.exit(not all(result.has_passed for result in results.values()))
