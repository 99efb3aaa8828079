"""How soon a lost member is out of the round, and whether a healthy one ever is."""

import re
import time
from datetime import datetime

from benchmarks.common import FORGIVING, running, spread, table
from tests.support.commands import SPREAD, coordinator_on
from tests.support.job import Job
from tests.support.waiting import wait_for


def regrouped_at(job, survivor, since):
    """When the survivor's agent got its first round after that time."""

    def times():
        log = job.kubectl("logs", survivor, "--timestamps", "--since=20s").stdout
        stamps = re.findall(r"^(\S+) elasticjob: round ", log, re.MULTILINE)
        return [at for stamp in stamps if (at := datetime.fromisoformat(stamp).timestamp()) > since]

    return wait_for(times)[0] - since


def run(cluster, repeats):
    safe_node = cluster.operator_pod()["spec"]["nodeName"]
    job = Job(cluster, "detection", replicas=3, minReplicas=1, pod=SPREAD, rendezvous=coordinator_on(safe_node))
    job.manifest["spec"]["failurePolicy"] = FORGIVING

    def signal(pod, name):
        return float(cluster.on_node(pod, f"date +%s.%N; kill -{name} $pids"))

    def kill_node(pod):
        since = time.time()
        cluster.ctl("kill-node", pod["spec"]["nodeName"])
        return since

    faults = {
        "Killed": (lambda pod: signal(pod, "KILL"), lambda pod: None),
        "Frozen": (lambda pod: signal(pod, "STOP"), lambda pod: signal(pod, "CONT")),
        "Node dead": (kill_node, lambda pod: cluster.ctl("start-node", pod["spec"]["nodeName"])),
    }
    seconds = {name: [] for name in faults}
    with running(job):
        for name, (strike, heal) in list(faults.items()) * repeats:
            job.trains(3, steps=100)
            spared = {safe_node, job.coordinator()["spec"]["nodeName"]}
            pods = [pod for pod in job.pods().values() if "deletionTimestamp" not in pod["metadata"]]
            victim = next(pod for pod in pods if pod["spec"]["nodeName"] not in spared)
            survivor = next(pod for pod in pods if pod["spec"]["nodeName"] != victim["spec"]["nodeName"])
            since = strike(victim)
            seconds[name].append(regrouped_at(job, survivor["metadata"]["name"], since))
            heal(victim)
    table(
        ["Member", "Survivors have their next round after: median (worst)"],
        [[k, spread(v)] for k, v in seconds.items()],
    )


def false_removals(cluster, repeats):
    hog = ["timeout", "60", "sh", "-c", "while :; do :; done"]
    hogs = f"import subprocess\nfor hog in [subprocess.Popen({hog}) for _ in range(8)]: hog.wait()"
    trials = {
        "16 busy processes in the workers' own containers, for 60 s": hogs,
        "A 30 s C call that holds the GIL": "import ctypes; ctypes.PyDLL(None).sleep(30)",
    }
    rows = []
    with running(Job(cluster, "healthy", minReplicas=1)) as job:
        for name, code in trials.items():
            job.trains(2)
            before = job.rendezvous["round"]
            for rank in (0, 1):
                job.order(rank, f"{code}\nlog('over', trial={name!r})")
            wait_for(lambda name=name, before=before: job.lines("over", trial=name) or job.rendezvous["round"] > before)
            job.trains(2)
            rows.append([name, job.rendezvous["round"] - before])
    table(["Trial", "Members removed"], rows)
