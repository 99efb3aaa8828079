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


def create(cluster, job, size, replace=False):
    """Seconds to make the pods; then to delete nine in ten, and from the start of that until all are back."""
    with contextlib.closing(parked.Births(cluster)) as births:
        began = time.monotonic()
        with parked.applied(cluster, job):
            seconds = [births.time_of(size) - began]
            if replace:
                url = f"/apis/elasticjob.dev/v1alpha1/namespaces/default/elasticjobs/{job['metadata']['name']}"
                wait_for(lambda: cluster.get(url)["status"]["replicas"] == size)
                kept = parked.names(cluster)[: size // 10]
                began = time.monotonic()
                parked.delete_all_but(cluster, kept)
                seconds += [time.monotonic() - began, births.time_of(2 * size - len(kept)) - began]
            return seconds


def job_controller(cluster, sizes, *flags):
    cluster.ctl("restart-controllers", *flags)
    create(cluster, parked.batch_job("warm-up", 1), 1)
    return [create(cluster, parked.batch_job(f"batch-{size}", size), size)[0] for size in sizes]


def run(cluster, sizes):
    unthrottled = job_controller(cluster, sizes, *UNTHROTTLED)
    default = job_controller(cluster, sizes)
    rows = []
    for size, slow, fast in zip(sizes, default, unthrottled, strict=True):
        ours, deleting, replacing = create(cluster, parked.elastic_job(f"large-{size}", size), size, replace=True)
        baselines = [f"{seconds:.1f} s, {seconds / ours:.2f}x" for seconds in (slow, fast)]
        rows.append([size, f"{ours:.1f} s", *baselines, f"{deleting:.1f} s", f"{replacing - deleting:.1f} s"])
    header = ["Pods", "We create", "Job controller", "Unthrottled", "Deleting 90%", "All back, after that"]
    table(header, rows)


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
            job = parked.elastic_job(f"churning-{size}", size)
            churn = threading.Thread(target=create, args=[cluster, job, size, True])
            churn.start()
            beside = resize_times(small, turns, lambda times, churn=churn: not churn.is_alive())
            median = statistics.median(beside)
            rows.append(
                [size, f"{alone:.2f} s", f"{median:.2f} s ({max(beside):.2f})", f"{median / alone:.2f}x", len(beside)]
            )
    table(["Pods that churn", "Resize alone", "Beside them: median (worst)", "Ratio", "Resizes"], rows)
