"""How long `kubectl elasticjob convert` takes, start-up included. Needs no cluster."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import spread, table

EXAMPLES = Path(__file__).parents[1] / "examples/moving-in"
PLUGIN = Path(sys.executable).with_name("kubectl-elasticjob")


def timed(command):
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def run(cluster, repeats):
    usual = "".join(f"---\n{path.read_text()}" for path in sorted(EXAMPLES.glob("*.yaml")))
    with tempfile.TemporaryDirectory() as folder:
        commands = {"`python -c pass`": [sys.executable, "-c", "pass"]}
        for times in (1, 10, 100, 1000):
            path = Path(folder, f"{times}.yaml")
            path.write_text(usual * times)
            commands[f"{usual.count('---') * times} jobs, {path.stat().st_size / 1000:.0f} kB"] = [
                PLUGIN,
                "convert",
                path,
            ]
        seconds = {name: [] for name in commands}
        # In turns, so that a busy moment slows them all.
        for name, command in list(commands.items()) * repeats:
            seconds[name].append(timed(command))
    bare = statistics.median(seconds["`python -c pass`"])
    table(
        ["Input", "Wall time: median (worst)", "Times a bare Python"],
        [[name, spread(taken), f"{statistics.median(taken) / bare:.1f}"] for name, taken in seconds.items()],
    )


if __name__ == "__main__":
    run(None, repeats=5)
