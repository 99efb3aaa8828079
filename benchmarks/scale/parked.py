"""Jobs whose pods a scheduling gate keeps off the nodes, so that a thousand of them fit."""

import contextlib
import json
import threading
import time

from tests.support.job import manifest
from tests.support.waiting import wait_for

GATED = {"schedulingGates": [{"name": "benchmark"}]}
LABEL = "benchmark=parked"
PODS = "/api/v1/namespaces/default/pods"
_ONLY_METADATA = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"


def elastic_job(name, replicas, **spec):
    job = manifest(name, replicas=replicas, pod=GATED, **spec)
    job["spec"]["template"]["metadata"] = {"labels": {"benchmark": "parked"}}
    return job


def batch_job(name, replicas):
    template = elastic_job(name, replicas)["spec"]["template"]
    template["spec"]["restartPolicy"] = "Never"
    spec = {"parallelism": replicas, "backoffLimit": 10**6, "template": template}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "namespace": "default"}, "spec": spec}


def _url(job):
    return f"/apis/{job['apiVersion']}/namespaces/default/{job['kind'].lower()}s"


def names(cluster, selector=LABEL):
    headers = {"Accept": _ONLY_METADATA.format("List")}
    listing = cluster.request("GET", PODS, params={"labelSelector": selector}, headers=headers).json()
    return [pod["metadata"]["name"] for pod in listing["items"] or []]


def delete_all_but(cluster, kept):
    """In one request."""
    spared = ",".join(f"metadata.name!={name}" for name in kept)
    query = {"labelSelector": LABEL, "fieldSelector": spared}
    cluster.request("DELETE", PODS, params=query, timeout=300).raise_for_status()


@contextlib.contextmanager
def applied(cluster, *jobs):
    try:
        for job in jobs:
            cluster.request("POST", _url(job), json=job).raise_for_status()
        yield
    finally:
        for job in jobs:
            cluster.request(
                "DELETE", f"{_url(job)}/{job['metadata']['name']}", params={"propagationPolicy": "Background"}
            )
        # The garbage collector alone would take 20 a second.
        wait_for(lambda: delete_all_but(cluster, []) or not names(cluster), seconds=600)


class Births:
    """When each pod was first seen, through a watch."""

    def __init__(self, cluster):
        self.times = []
        options = {"params": {"labelSelector": LABEL, "watch": 1}, "headers": {"Accept": _ONLY_METADATA.format("")}}
        response = cluster.request("GET", PODS, stream=True, timeout=3600, **options)
        threading.Thread(target=self._watch, args=[response], daemon=True).start()

    def _watch(self, response):
        for line in response.iter_lines(chunk_size=None):
            if self.times is None:
                return response.close()
            if json.loads(line)["type"] == "ADDED":
                self.times.append(time.monotonic())
        return None

    def time_of(self, number):
        wait_for(lambda: len(self.times) >= number, f"{number} pods", seconds=600)
        return self.times[number - 1]

    def close(self):
        self.times = None
