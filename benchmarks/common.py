import contextlib
import statistics

from tests.support.waiting import wait_for

FORGIVING = {"maxRestarts": 1000, "resetAfterSeconds": 1}  # a killed pod is a fault, and back-offs would grow


@contextlib.contextmanager
def running(*jobs):
    """Leaves the cluster quiet for the next measurement."""
    try:
        for job in jobs:
            job.apply()
        yield jobs[0]
    finally:
        for job in jobs:
            job.remove()
        cluster = jobs[0].cluster
        wait_for(lambda: not any("deletionTimestamp" in pod["metadata"] for pod in cluster.pods("default")))


def spread(seconds):
    return f"{statistics.median(seconds):.2f} s ({max(seconds):.2f})"


def table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
