"""The baseline: stock torchrun in plain pods, with the store in worker 0 and PyTorch's default timers."""

import itertools

from tests.support.job import SCRIPT, Script, manifest


class PlainPods(Script):
    def __init__(self, cluster, name, replicas, arguments, flags=None):
        super().__init__(cluster.checkpoints, name)
        self.cluster, self.name, self._replicas = cluster, name, replicas
        self._numbers, self._pods = itertools.count(), []
        endpoint = f"--rdzv-endpoint={name}-0.{name}:29400"
        flags = flags or ["--nnodes=2:4", "--rdzv-backend=c10d", endpoint, "--max-restarts=100", "--local-addr=$(IP)"]
        env = [
            {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": "TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "value": "1"},  # or a newcomer hangs
        ]
        container = {"command": ["torchrun", *flags, SCRIPT, *arguments], "env": env}
        self._spec = manifest(name, container=container)["spec"]["template"]["spec"]
        self.mount(self._spec)

    def _object(self, kind, name, spec):
        return {
            "apiVersion": "v1",
            "kind": kind,
            "metadata": {"name": name, "labels": {"app": self.name}},
            "spec": spec,
        }

    def apply(self):
        spec = {"clusterIP": "None", "selector": {"app": self.name}, "publishNotReadyAddresses": True}
        self.cluster.apply(self._object("Service", self.name, spec))
        self.scale(self._replicas)

    def scale(self, replicas):
        self._replicas = replicas
        while len(self._pods) < replicas:
            name = f"{self.name}-{next(self._numbers)}"
            spec = {**self._spec, "hostname": name, "subdomain": self.name, "restartPolicy": "OnFailure"}
            self.cluster.apply(self._object("Pod", name, spec))
            self._pods.append(name)
        while len(self._pods) > replicas:
            self.cluster.kubectl("delete", "pod", self._pods.pop(), "--wait=false")

    def pods(self):
        return {pod["metadata"]["name"]: pod for pod in self.cluster.pods("default", f"app={self.name}")}

    def delete_pod(self, name):
        """And replaces it at once, as a controller would."""
        self.cluster.kubectl("delete", "pod", name, "--wait=false")
        self._pods.remove(name)
        self.scale(self._replicas)

    def remove(self):
        self.cluster.kubectl("delete", "pods,services", "-l", f"app={self.name}", "--grace-period=1")
