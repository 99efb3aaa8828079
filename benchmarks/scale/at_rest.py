"""The operator's memory, CPU and writes while nothing changes, and the size of status."""

import json
import time

from benchmarks.common import table
from benchmarks.footprint import cpu_seconds, mebibytes
from benchmarks.scale import parked
from tests.support.waiting import wait_for

WINDOW_SECONDS = 30
JOBS = "/apis/elasticjob.dev/v1alpha1/namespaces/default/elasticjobs"
MOST_COORDINATORS = 20  # the rest stay unscheduled too


def measure(cluster, count, replicas):
    cluster.scale_operator(0)
    cluster.scale_operator(2)
    operator = cluster.operator_pod()
    nowhere = {"rendezvous": {"coordinator": {"nodeSelector": {"parked": "true"}}}}
    jobs = [
        parked.elastic_job(f"rest-{n}", replicas, **(nowhere if n >= MOST_COORDINATORS else {})) for n in range(count)
    ]
    with parked.applied(cluster, *jobs):

        def statuses():
            return [job.get("status", {}) for job in cluster.get(JOBS)["items"]]

        def is_quiet():
            before = cluster.writes()
            time.sleep(5)
            return cluster.writes() == before and [each.get("replicas") for each in statuses()] == [replicas] * count

        wait_for(is_quiet, seconds=600)
        writes, cpu = cluster.writes(), cpu_seconds(cluster, operator)
        time.sleep(WINDOW_SECONDS)
        share = (cpu_seconds(cluster, operator) - cpu) / WINDOW_SECONDS
        writes = int(cluster.writes() - writes)
        peak = mebibytes(cluster.on_node(operator, "set -- $pids; cat /proc/$1/status"), "VmHWM")
        status = max(len(json.dumps(each, separators=(",", ":"))) for each in statuses())
    wait_for(lambda: not parked.names(cluster, "elasticjob.dev/job"), seconds=600)
    return [f"{count} of {replicas} pods", f"{peak:.0f} MiB", f"{share:.1%}", writes, f"{status / 1024:.1f} KiB"]


def run(cluster, sizes):
    rows = [measure(cluster, *shape) for size in sizes for shape in ((1, size), (size // 5, 5))]
    table(["Jobs", "Peak memory", "Share of a core", f"Writes in {WINDOW_SECONDS} s", "Largest status"], rows)
