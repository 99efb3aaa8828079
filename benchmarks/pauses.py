"""The longest gap between two steps when a job grows, has a pod killed, has one frozen, and shrinks."""

import statistics
import time

from benchmarks import plot
from benchmarks.common import FORGIVING, running, spread, table
from benchmarks.on_loopback import Ours, Torchft
from benchmarks.plain_pods import PlainPods
from tests.support.commands import library
from tests.support.job import Job
from tests.support.waiting import wait_for

PATIENCE_SECONDS = 400
FREEZE_SECONDS = 60
EVENTS = ("Grow", "Shrink", "Kill", "Freeze")
PLAIN, TUNED = "Plain pods, store in worker 0", "Tuned stock torchrun"
TORCHFT, TORCHFT_BEST = "torchft, 5 s heartbeat (default)", "torchft, 0.5 s heartbeat"


def measure(job, repeats):
    """The gaps for each event, and the steps of the first cycle. A freeze that is not survived is the last event."""
    gaps = {event: [] for event in EVENTS}

    def timed(event, action, world):
        since = time.time()
        action()
        members = job.trains(world, steps=20, seconds=PATIENCE_SECONDS)
        gaps[event].append(job.longest_gap(since))
        return max(members, key=lambda name: int(name.rpartition("-")[2]))

    def kill(victim):
        known = {line["pod"] for line in job.lines("step")}
        job.kill(victim)
        wait_for(lambda: {line["pod"] for line in job.lines("step")} - known, "the replacement", PATIENCE_SECONDS)

    def freeze(victim):
        job.signal(victim, "STOP")
        job.trains(2, seconds=FREEZE_SECONDS)
        job.signal(victim, "CONT")

    job.trains(2, steps=20, seconds=PATIENCE_SECONDS)
    first_cycle, began = [], time.time() - 1
    for _ in range(repeats):
        newest = timed("Grow", lambda: job.scale(3), 3)
        timed("Kill", lambda newest=newest: kill(newest), 3)
        timed("Shrink", lambda: job.scale(2), 2)
        first_cycle = first_cycle or [line for line in job.lines("step") if line["time"] > began]
    newest = timed("Grow", lambda: job.scale(3), 3)
    try:
        for _ in range(repeats):
            timed("Freeze", lambda: freeze(newest), 3)
    except TimeoutError:
        job.signal(newest, "CONT")
        gaps["Freeze"] = []
    return gaps, first_cycle


def compare(title, systems, repeats, chosen):
    results = {}
    for name, make in systems.items():
        if not chosen or any(word.lower() in name.lower() for word in chosen):
            with running(make()) as job:
                results[name] = measure(job, repeats)
    never = f"no step in {FREEZE_SECONDS} s"
    rows = [[name, *(spread(gaps[e]) if gaps[e] else never for e in EVENTS)] for name, (gaps, _) in results.items()]
    table([f"{title}: median (worst)", *EVENTS], rows)
    return results


def ratios(results, pairs):
    def ratio(ours, theirs, event):
        medians = [statistics.median(results[name][0][event] or [0]) for name in (theirs, ours)]
        return f"{medians[0] / medians[1]:.1f}x" if all(medians) else ""

    present = [pair for pair in pairs if set(pair) <= results.keys()]
    rows = [[f"{ours} against {theirs}", *(ratio(ours, theirs, e) for e in EVENTS)] for ours, theirs in present]
    table(["Times shorter", *EVENTS], rows)


def run(cluster, repeats, chosen=()):
    bounds = {"minReplicas": 2, "failurePolicy": FORGIVING}
    unchanged = {**bounds, "container": {"args": ["--model"]}}
    systems = {
        PLAIN: lambda: PlainPods(cluster, "plain", 2, ["--model"]),
        TUNED: lambda: PlainPods(cluster, "tuned", 2, ["--model"], tuned=True),
        "`Restart`": lambda: Job(cluster, "restart", **unchanged),
        "`WarmRestart`": lambda: Job(cluster, "warm", resize={"strategy": "WarmRestart"}, **unchanged),
        "`InPlace`": lambda: Job(cluster, "in-place", **bounds, **library("InPlace")),
    }
    results = compare("On the cluster", systems, repeats, chosen)
    ratios(results, [(ours, theirs) for ours in list(systems)[2:] for theirs in (PLAIN, TUNED)])
    if not chosen:
        plot.steps_against_time({name: steps for name, (_, steps) in results.items()})


def against_torchft(cluster, repeats, chosen=()):
    systems = {
        TORCHFT: lambda: Torchft(cluster, "torchft", 5),
        TORCHFT_BEST: lambda: Torchft(cluster, "torchft-best", 0.5),
        "`InPlace`": lambda: Ours(cluster, "ours", "InPlace", ["learn.py"]),
    }
    ratios(compare("On loopback", systems, repeats, chosen), [("`InPlace`", TORCHFT), ("`InPlace`", TORCHFT_BEST)])
