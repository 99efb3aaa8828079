"""What the training library costs: when nothing happens, when pods keep dying, and when the state is large."""

import itertools
import re
import statistics
import time
from pathlib import Path

from benchmarks.common import FORGIVING, running, spread, table
from benchmarks.on_loopback import Ours
from tests.support.commands import library
from tests.support.job import Job
from tests.support.waiting import wait_for

KILL_SECONDS = 60
KILLS = 2


def steady_state(cluster, repeats):
    loops = {"Plain DDP": ("Restart", []), "`elasticjob.Run`, in place": ("InPlace", ["--library"])}
    means = {name: [] for name in loops}
    for name, (strategy, flags) in list(loops.items()) * min(repeats, 3):
        with running(Ours(cluster, "steady", strategy, ["steady.py", *flags])) as job:
            means[name].append(1000 * wait_for(lambda job=job: job.lines("mean", rank=0))[0]["seconds"])
    plain = statistics.median(means["Plain DDP"])
    rows = [
        [name, f"{statistics.median(ms):.2f} ms ({min(ms):.2f}-{max(ms):.2f})", f"{statistics.median(ms) / plain:.3f}"]
        for name, ms in means.items()
    ]
    table(["Loop", "Step: median (range)", "Against plain"], rows)


def _steps_per_second(job, world):
    """Asleep, as between the kills: watching the log would take time from the job."""
    job.trains(world, steps=20)
    began = time.time()
    time.sleep(15)
    lines = [line for line in job.lines("step", rank=0) if line["time"] > began]
    return (lines[-1]["step"] - lines[0]["step"]) / (lines[-1]["time"] - lines[0]["time"])


def useful_steps(cluster, repeats):
    warm = {"resize": {"strategy": "WarmRestart"}, "container": {"args": ["--model"]}}
    rows = []
    for name, settings in {"`WarmRestart`": warm, "`InPlace`": library("InPlace")}.items():
        with running(Job(cluster, "useful", minReplicas=2, failurePolicy=FORGIVING, **settings)) as job:
            rates = {2: _steps_per_second(job, 2)}
            job.scale(3)
            rates[3] = _steps_per_second(job, 3)
            began = time.time()
            for kill in range(KILLS):
                job.kill(job.trains(3, steps=1)[kill % 3])
                time.sleep(began + (kill + 1) * KILL_SECONDS - time.time())
            lines = [line for line in job.lines("step", rank=0) if line["time"] > began]
        possible = sum((b["time"] - a["time"]) * rates[b["world"]] for a, b in itertools.pairwise(lines))
        useful = lines[-1]["step"] - lines[0]["step"]
        rows.append([name, useful, round(possible), f"{useful / possible:.1%}"])
    table(["Strategy", "Steps gained", "With no faults, at the same sizes", "Useful"], rows)


def _megabytes(pid, field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def state_size(cluster, repeats):
    rows = []
    for size in (50, 500):
        gaps, peak = {1: [], 2: []}, 0
        script = ["learn.py", f"--ballast-megabytes={size}"]
        with running(Ours(cluster, "large", "InPlace", script, replicas=1, minimum=1)) as job:
            job.trains(1, steps=20)
            at_rest = _megabytes(job.lines("start")[0]["pid"], "VmRSS")
            for world in (2, 1) * repeats:
                since = time.time()
                job.scale(world)
                members = job.trains(world, steps=20)
                gaps[world].append(job.longest_gap(since))
                wait_for(lambda job=job: not list(job.folder.glob("saves/.partial-*")), "the save")
                peak = max(peak, *(_megabytes(job.lines("start", pod=pod)[0]["pid"], "VmHWM") for pod in members))
        rows.append([f"{size} MB", spread(gaps[2]), spread(gaps[1]), f"{(peak - at_rest) / size:.2f}"])
    table(["State", "Grow: median (worst)", "Shrink", "Most extra copies in any process"], rows)
