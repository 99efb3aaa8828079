"""Making and replacing pods, and what that costs a small job next door."""

import contextlib
import itertools
import json
import statistics
import threading
import time

from benchmarks.common import running, table
from benchmarks.scale import parked
from tests.support.job import Job
from tests.support.waiting import wait_for

UNTHROTTLED = "--kube-api-qps=10000", "--kube-api-burst=10000"


@contextlib.contextmanager
def created(cluster, job, size):
    """Gives the seconds that it took, and the watch that timed it."""
    with contextlib.closing(parked.Births(cluster)) as births:
        began = time.monotonic()
        with parked.applied(cluster, job):
            yield births.time_of(size) - began, births


def replace(cluster, job, size, births, at_once):
    """Seconds from the deletion of nine pods in ten until all are back.

    The API server deletes them one by one. For the operator to meet the whole loss at once, it is frozen meanwhile.
    """
    url = f"/apis/elasticjob.dev/v1alpha1/namespaces/default/elasticjobs/{job['metadata']['name']}"
    wait_for(lambda: cluster.get(url)["status"]["replicas"] == size)
    kept, leader, before = parked.names(cluster)[: size // 10], cluster.operator_pod(), len(births.times)
    if at_once:
        cluster.signal(leader, "STOP")
    try:
        parked.delete_all_but(cluster, kept)
    finally:
        began = time.monotonic()
        if at_once:
            cluster.signal(leader, "CONT")
    return births.time_of(before + size - len(kept)) - began


def job_controller(cluster, size, wired=False):
    with created(cluster, parked.batch_job(f"batch-{size}", size, wired), size) as (seconds, _):
        return seconds


def set_controller_flags(cluster, *flags):
    cluster.ctl("restart-controllers", *flags)
    job_controller(cluster, 1)


def run(cluster, sizes):
    set_controller_flags(cluster, *UNTHROTTLED)
    unthrottled = {size: [job_controller(cluster, size, wired) for wired in (False, True)] for size in sizes}
    set_controller_flags(cluster)
    creating, replacing = [], []
    for size in sizes:
        baselines = [job_controller(cluster, size), *unthrottled[size]]
        job = parked.elastic_job(f"large-{size}", size)
        with created(cluster, job, size) as (ours, births):
            replaced = [replace(cluster, job, size, births, at_once) for at_once in (True, False)]
        for rows, others in ((creating, baselines), (replacing, replaced)):
            rows.append([size, f"{ours:.1f} s", *(f"{seconds:.1f} s, {seconds / ours:.2f}x" for seconds in others)])
    table(["Pods", "We create", "Job controller", "Unthrottled", "Unthrottled, with our pods"], creating)
    table(["Pods", "We create", "90% back: met at once", "Met as they go"], replacing)


def churn(cluster, size):
    job = parked.elastic_job(f"churning-{size}", size)
    with created(cluster, job, size) as (_, births):
        replace(cluster, job, size, births, at_once=False)


def resize_times(job, sizes, until):
    """From an edit of the spec until status shows the new round. A spare is ready, so no pod has to start."""
    url, times = f"/apis/elasticjob.dev/v1alpha1/namespaces/default/elasticjobs/{job.name}", []
    while not until(times):
        size, began = next(sizes), time.monotonic()
        edit = {"spec": {"resize": {"allowedSizes": [size]}}}
        job.cluster.request("PATCH", url, json=edit, headers={"Content-Type": "application/merge-patch+json"})
        watch = {"watch": 1, "fieldSelector": f"metadata.name={job.name}"}
        with job.cluster.request("GET", url.rpartition("/")[0], params=watch, stream=True) as changes:
            for line in changes.iter_lines(chunk_size=None):
                if json.loads(line)["object"]["status"]["rendezvous"]["worldSize"] == size:
                    break
        times.append(time.monotonic() - began)
        job.trains(size)
    return times


def neighbour(cluster, sizes):
    small = Job(cluster, "small", minReplicas=1, resize={"strategy": "WarmRestart", "allowedSizes": [2]})
    rows, turns = [], itertools.cycle([1, 2])
    with running(small):
        small.trains(2)
        alone = statistics.median(resize_times(small, turns, lambda times: len(times) == 20))
        for size in sizes:
            large = threading.Thread(target=churn, args=[cluster, size])
            large.start()
            beside = resize_times(small, turns, lambda times, large=large: not large.is_alive())
            median = statistics.median(beside)
            rows.append(
                [size, f"{alone:.2f} s", f"{median:.2f} s ({max(beside):.2f})", f"{median / alone:.2f}x", len(beside)]
            )
    table(["Pods that churn", "Resize alone", "Beside them: median (worst)", "Ratio", "Resizes"], rows)
