"""The longest gap between two steps when a job grows, loses a pod and shrinks."""

import statistics
import time

from benchmarks.common import running, spread, table
from benchmarks.plain_pods import PlainPods
from tests.support.job import Job
from tests.support.waiting import wait_for

PATIENCE_SECONDS = 400
EVENTS = ("Grow", "Pod lost", "Shrink")


def measure(job, repeats):
    gaps = {event: [] for event in EVENTS}

    def timed(event, action, world):
        since = time.time()
        action()
        members = job.trains(world, steps=20, seconds=PATIENCE_SECONDS)
        gaps[event].append(job.longest_gap(since))
        return members

    def pods_seen():
        return {line["pod"] for line in job.lines("start")}

    def lose(victim):
        known = pods_seen()
        job.delete_pod(victim)
        wait_for(lambda: pods_seen() - known, "the replacement", PATIENCE_SECONDS)

    job.trains(2, seconds=PATIENCE_SECONDS)
    for _ in range(repeats):
        members = timed("Grow", lambda: job.scale(3), 3)
        newest = max(members, key=lambda name: int(name.rpartition("-")[2]))
        timed("Pod lost", lambda newest=newest: lose(newest), 3)
        timed("Shrink", lambda: job.scale(2), 2)
    return gaps


def run(cluster, repeats):
    settings = {"minReplicas": 2, "maxReplicas": 4, "container": {"args": ["--model"]}}
    systems = {
        "Our handler": Job(cluster, "managed", **settings),
        "`backend: C10d`": Job(cluster, "c10d", rendezvous={"backend": "C10d"}, **settings),
        "Plain pods, store in worker 0": PlainPods(cluster, "plain", 2, ["--model"]),
    }
    results = {}
    for name, job in systems.items():
        with running(job):
            results[name] = measure(job, repeats)
    ours = {event: statistics.median(gaps) for event, gaps in results["Our handler"].items()}
    rows = [
        [name, *(f"{spread(gaps[event])}, {statistics.median(gaps[event]) / ours[event]:.1f}x" for event in EVENTS)]
        for name, gaps in results.items()
    ]
    table(["Median (worst), and against ours", *EVENTS], rows)
