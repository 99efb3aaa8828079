"""The kinds of fault. Each public method is one, and returns once the fault is over."""

import contextlib
import os
import signal
import time

from tests.support.cluster import OPERATOR_NAMESPACE
from tests.support.holds import Hold
from tests.support.nccl import cut_link
from tests.support.waiting import wait_for

_MOMENT_SECONDS = 40  # after which a fault that waits for its moment is given up


class Missed(Exception):
    """The moment for a fault did not come."""


class Faults:
    """Those that are the same on the cluster and on loopback."""

    outage_seconds = 7  # of a fault that lasts: long enough to be noticed
    heartbeat_timeout = 4
    hang_seconds = 180

    def __init__(self, job, chance, hang_seconds=None):
        self.hang_seconds = hang_seconds or self.hang_seconds
        self._job, self._cluster, self._chance = job, job.cluster, chance
        self._dead = set()

    @classmethod
    def kinds(cls, moments=()):
        """One that is named ..._at_MOMENT is only for a script that has that moment."""
        names = [name for name in dir(cls) if not name.startswith("_") and callable(getattr(cls, name))]
        return [name for name in names if name != "kinds" and name.partition("_at_")[2] in ("", *moments)]

    def _running(self, role="worker"):
        def running():
            pods = [pod for name, pod in self._job.pods(role).items() if name not in self._dead]
            pods = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"] and "status" in pod]
            return [
                pod for pod in pods if "running" in pod["status"].get("containerStatuses", [{}])[0].get("state", {})
            ]

        return self._chance.choice(wait_for(running, f"a running {role}", self.hang_seconds))

    def _for_a_while(self, start, stop):
        start()
        time.sleep(self.outage_seconds)
        stop()

    def _freeze(self, pod):
        self._for_a_while(lambda: self._cluster.signal(pod, "STOP"), lambda: self._cluster.signal(pod, "CONT"))

    def delete_pod(self):
        self._job.delete_pod(self._running()["metadata"]["name"])

    def kill_pod(self):
        self._cluster.signal(self._running(), "KILL")

    def freeze_pod(self):
        self._freeze(self._running())

    def kill_coordinator(self):
        self._cluster.signal(self._running("coordinator"), "KILL")

    def freeze_coordinator(self):
        self._freeze(self._running("coordinator"))

    def resize(self):
        self._job.scale(self._chance.choice(sorted({2, 3, 4} - {self._job.get()["spec"]["replicas"]})))


class ClusterFaults(Faults):
    def kill_process(self):
        script = "for p in $pids; do grep -qs torchrun /proc/$p/cmdline || kill -9 $p; done"
        self._cluster.on_node(self._running(), script)

    def cut_off_pod(self):
        pod = self._running()
        self._for_a_while(lambda: self._cluster.drop_packets(pod), lambda: self._cluster.restore_packets(pod))

    def kill_node(self):
        """There are only three, so it comes back."""
        node = self._chance.choice(self._cluster.nodes())
        self._for_a_while(lambda: self._cluster.ctl("kill-node", node), lambda: self._cluster.ctl("start-node", node))

    def kill_operator(self):
        pod = wait_for(self._cluster.operator_pod)
        if "containerID" in pod["status"].get("containerStatuses", [{}])[0]:
            self._cluster.signal(pod, "KILL")
        # A new pod, since the kubelet would wait longer and longer before each restart of this one.
        self._cluster.kubectl("-n", OPERATOR_NAMESPACE, "delete", "pod", pod["metadata"]["name"], "--wait=false")

    def stop_api_server(self):
        self._for_a_while(lambda: self._cluster.ctl("stop-api"), lambda: self._cluster.ctl("start-api"))


class LoopbackFaults(Faults):
    outage_seconds = 3
    heartbeat_timeout = 2
    hang_seconds = 90  # longer than the drain, so that a wait for its end counts as a long pause

    def kill_process(self):
        pod = self._running()
        steps = self._job.lines("step", pod=pod["metadata"]["name"])
        if steps and steps[-1]["pid"] in self._cluster.process_of(pod).pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(steps[-1]["pid"], signal.SIGKILL)

    def kill_node_for_good(self):
        """Its pod stays Terminating until the end. The job must have dealt with the last one first.

        Two silent pods that a new coordinator cannot account for might be a second world, which rightly needs a person.
        """

        def are_dismissed():
            pods = self._job.pods()
            return all(name not in pods or "deletionTimestamp" in pods[name]["metadata"] for name in self._dead)

        wait_for(are_dismissed, "the last dead node's pod to be replaced", self.hang_seconds)
        pod = self._running()
        self._dead.add(pod["metadata"]["name"])
        self._cluster.kill_node_of(pod)

    def restart_operator(self):
        self._cluster.scale_operator(1)

    @contextlib.contextmanager
    def _held(self, hold):
        """Yields the pod that has reached the hold, and lets it go on afterwards."""
        try:
            try:
                hold.is_reached(_MOMENT_SECONDS)
            except TimeoutError:
                raise Missed from None
            if not (pod := self._job.pods().get(hold.wait())):
                raise Missed  # an earlier fault has taken it
            yield pod
        finally:
            hold.withdraw()

    def _kill_in(self, moment, rank=0):
        """Half of the time it strikes the pod that is there, and otherwise any pod."""
        with self._held(Hold(self._job, rank, moment)) as pod:
            self._cluster.signal(self._chance.choice([pod, self._running()]), "KILL")
            time.sleep(self._chance.uniform(0, 1))

    def _delete_in(self, moment):
        with self._held(Hold(self._job, 0, moment)) as pod:
            self._job.delete_pod(pod["metadata"]["name"])
            time.sleep(self._chance.uniform(0, self.outage_seconds))

    def _in_transfer(self):
        """A pod is deleted, so that its replacement needs the state."""
        hold = Hold(self._job, [1, 2, 3], "transfer", how="freeze_in_next_message(name)")
        self.delete_pod()
        return self._held(hold)

    def kill_at_evaluation(self):
        self._kill_in("evaluation")

    def delete_at_evaluation(self):
        self._delete_in("evaluation")

    def kill_at_save(self):
        self._kill_in("save")

    def delete_at_save(self):
        self._delete_in("save")

    def kill_at_between_updates(self):
        self._kill_in("between_updates", self._chance.randrange(2))

    def kill_at_transfer(self):
        with self._in_transfer() as pod:
            self._cluster.signal(pod, "KILL")

    def freeze_at_transfer(self):
        with self._in_transfer() as pod:
            self._freeze(pod)


class NcclModelFaults(LoopbackFaults):
    def cut_link(self):
        """Every world has ranks 0 and 1."""
        cut_link(self._job, self._chance.randrange(2), seconds=self.hang_seconds)
