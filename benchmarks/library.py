"""What the training library costs: when nothing happens, and when the state is large."""

import re
import shutil
import statistics
import time
from pathlib import Path

from benchmarks.common import running, spread, table
from benchmarks.on_loopback import Ours
from tests.support.cluster import ROOT
from tests.support.plain_torchrun import under_plain_torchrun
from tests.support.waiting import wait_for


def steady_state(cluster, repeats):
    loops = {
        "Plain DDP": ("Restart", []),
        "DDP with `run.track`": ("Auto", ["--track"]),
        "`run.steps`": ("Auto", ["--library"]),
    }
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


def attached(cluster, repeats):
    def with_scripts(run):
        shutil.copytree(ROOT / "benchmarks/scripts", run.folder, dirs_exist_ok=True)

    rows = []
    for framework in ("transformers", "lightning"):
        plain, ours, script = [], [], ["steady_trainer.py", framework]
        for _ in range(min(repeats, 3)):
            run = under_plain_torchrun(cluster.checkpoints, 2, *script, before=with_scripts, OMP_NUM_THREADS="1")
            plain.append(1000 * run.lines("mean", rank=0)[0]["seconds"])
            with running(Ours(cluster, "attached", "Auto", script)) as job:
                ours.append(1000 * wait_for(lambda job=job: job.lines("mean", rank=0))[0]["seconds"])
        cells = [f"{statistics.median(ms):.2f} ms ({min(ms):.2f}-{max(ms):.2f})" for ms in (plain, ours)]
        rows.append([framework, *cells, f"{statistics.median(ours) / statistics.median(plain):.3f}"])
    table(["Step: median (range)", "Plain torchrun", "Attached", "Ratio"], rows)


def _megabytes(pid, field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def state_size(cluster, repeats):
    rows = []
    for way, flags in {"In place": [], "Hand-over": ["--reads-rank"]}.items():
        for size in (100, 1000):
            gaps, peak = {1: [], 2: []}, 0
            script = ["tracked.py", f"--ballast-megabytes={size}", *flags]
            with running(Ours(cluster, "large", "Auto", script, replicas=1, minimum=1)) as job:
                job.trains(1, steps=20)
                at_rest = _megabytes(job.lines("start")[0]["pid"], "VmRSS")
                for world in (2, 1) * repeats:
                    since = time.time()
                    job.scale(world)
                    pids = [job.lines("start", pod=pod)[-1]["pid"] for pod in job.trains(world, steps=20)]
                    gaps[world].append(job.longest_gap(since))
                    wait_for(lambda job=job: not list(job.folder.glob("saves/.partial-*")), "the save")
                    peak = max(peak, *(_megabytes(pid, "VmHWM") for pid in pids))
            rows.append([way, f"{size} MB", spread(gaps[2]), spread(gaps[1]), f"{(peak - at_rest) / size:.2f}"])
    table(["Way", "State", "Grow: median (worst)", "Shrink", "Most extra copies in any process"], rows)
