"""One real job under random faults. Some strike while it is still recovering from the last one."""

import argparse
import collections
import contextlib
import itertools
import random
import statistics
import sys
import time

from tests.support.cluster import OPERATOR_NAMESPACE, Cluster
from tests.support.commands import SPREAD
from tests.support.job import Job
from tests.support.waiting import wait_for

OUTAGE_SECONDS = 7  # of a fault that lasts: long enough to be noticed
HANG_SECONDS = 120


class Faults:
    """Each public method is one kind of fault. It returns once the fault is over."""

    def __init__(self, job, chance):
        self._job, self._cluster, self._chance = job, job.cluster, chance

    def _running(self, role="worker"):
        def running():
            pods = [pod for pod in self._job.pods(role).values() if "deletionTimestamp" not in pod["metadata"]]
            return [pod for pod in pods if pod["status"].get("containerStatuses", [{}])[0].get("ready")]

        return self._chance.choice(wait_for(running, f"a running {role}", HANG_SECONDS))

    def _for_a_while(self, start, stop):
        start()
        time.sleep(OUTAGE_SECONDS)
        stop()

    def _freeze(self, pod):
        self._for_a_while(lambda: self._cluster.signal(pod, "STOP"), lambda: self._cluster.signal(pod, "CONT"))

    def delete_pod(self):
        self._job.delete_pod(self._running()["metadata"]["name"], "--ignore-not-found")

    def kill_pod(self):
        self._cluster.signal(self._running(), "KILL")

    def kill_process(self):
        self._cluster.on_node(
            self._running(), "for p in $pids; do grep -qs torchrun /proc/$p/cmdline || kill -9 $p; done"
        )

    def freeze_pod(self):
        self._freeze(self._running())

    def cut_off_pod(self):
        pod = self._running()
        self._for_a_while(lambda: self._cluster.drop_packets(pod), lambda: self._cluster.restore_packets(pod))

    def kill_node(self):
        node = self._chance.choice(self._cluster.nodes())
        self._for_a_while(lambda: self._cluster.ctl("kill-node", node), lambda: self._cluster.ctl("start-node", node))

    def kill_coordinator(self):
        self._cluster.signal(self._running("coordinator"), "KILL")

    def freeze_coordinator(self):
        self._freeze(self._running("coordinator"))

    def kill_operator(self):
        pod = wait_for(self._cluster.operator_pod)
        if "containerID" in pod["status"].get("containerStatuses", [{}])[0]:
            self._cluster.signal(pod, "KILL")
        # A new pod, since the kubelet would wait longer and longer before each restart of this one.
        self._cluster.kubectl("-n", OPERATOR_NAMESPACE, "delete", "pod", pod["metadata"]["name"], "--wait=false")

    def stop_api_server(self):
        self._for_a_while(lambda: self._cluster.ctl("stop-api"), lambda: self._cluster.ctl("start-api"))

    def resize(self):
        self._job.scale(self._chance.choice(sorted({2, 3, 4} - {self._job.get()["spec"]["replicas"]})))


def settle(job):
    """Until the script trains at full size, on the very pods that status names."""

    def settled():
        body = job.get()
        with contextlib.suppress(TimeoutError):
            training = job.trains(body["spec"]["replicas"], steps=10, seconds=3)
            return training == [member["pod"] for member in job.rendezvous["members"]]
        return False

    wait_for(settled, "the job to settle", HANG_SECONDS)


def overlapping_worlds(job):
    """A member that is frozen just after a step logs it late, so only steps that every rank has logged count."""
    by_step = collections.defaultdict(list)
    for line in job.lines("step"):
        by_step[line["group"], line["step"]].append(line)
    whole = sorted(
        (lines[0]["time"], group) for (group, _), lines in by_step.items() if len(lines) == lines[0]["world"]
    )
    runs = [group for group, _ in itertools.groupby(group for _, group in whole)]
    return len(runs) - len(set(runs))


def soak(job, count, chance):
    faults = Faults(job, chance)
    kinds = [name for name in vars(Faults) if not name.startswith("_")]
    plan = chance.sample(list(itertools.islice(itertools.cycle(kinds), count)), count)
    pauses, unsettled, hangs = collections.defaultdict(list), [], 0
    settle(job)
    since = time.time()
    for number, kind in enumerate(plan, start=1):
        unsettled.append(kind)
        getattr(faults, kind)()
        if number < count and chance.random() < 0.25:
            time.sleep(chance.uniform(0, 3))
            continue
        try:
            settle(job)
        except TimeoutError:
            print(f"HANG after {unsettled}\n{job.report()}")
            hangs += 1
            break
        pauses[kind if len(unsettled) == 1 else "several at once"].append(job.longest_gap(since))
        print(f"{number:3} {' + '.join(unsettled)}: paused {job.longest_gap(since):.1f} s", flush=True)
        unsettled, since = [], time.time()

    print("\n| Fault | Recoveries | Median pause | Worst pause |\n| --- | --- | --- | --- |")
    for kind, of_kind in [*sorted(pauses.items()), ("all", list(itertools.chain(*pauses.values())))]:
        figures = f"{len(of_kind)} | {statistics.median(of_kind):.1f} s | {max(of_kind):.1f} s"
        print(f"| {kind.replace('_', ' ')} | {figures} |")
    own_faults = plan.count("kill_pod") + plan.count("kill_process")
    restarts = sum(event["message"].startswith("Restart ") for event in job.events())
    overlaps = overlapping_worlds(job)
    print(
        f"\n{number} faults, {hangs} hangs, {overlaps} overlapping worlds, {restarts} restarts for {own_faults} kills"
    )
    return not hangs and not overlaps and restarts <= own_faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    # The quick refill keeps the back-off short, so that the pauses show the recovery itself.
    policy = {"maxRestarts": 1000, "resetAfterSeconds": 20}
    job = Job(Cluster(), "soak", replicas=3, minReplicas=2, pod=SPREAD, failurePolicy=policy).apply()
    try:
        passed = soak(job, args.faults, random.Random(args.seed))
        if passed:
            job.succeeds()
    finally:
        job.remove()
    sys.exit(not passed)


if __name__ == "__main__":
    main()
