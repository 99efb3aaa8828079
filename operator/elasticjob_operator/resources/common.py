"""What all of a job's objects share."""

import hashlib
import hmac
from dataclasses import dataclass

from elasticjob.protocol import wire
from elasticjob.protocol.settings import TOKEN_VARIABLE
from elasticjob_api import Object, names
from elasticjob_api.command import hook_can_load
from elasticjob_api.job import Job

RUNTIME_VOLUME = "elasticjob-runtime"
RUNTIME_PATH = "/elasticjob"
LAUNCH = ["sh", f"{RUNTIME_PATH}/launch.sh"]
ISTIO_KEY = "sidecar.istio.io/inject"
_TEMPORARY = "elasticjob-tmp"


@dataclass(frozen=True)
class Config:
    key: str
    namespace: str = ""  # the operator's own
    network_policy: bool = True
    node_cidrs: tuple[str, ...] = ()
    port_forward: bool = False  # to reach coordinators

    def token(self, job: Job, holder: str) -> str:
        return hmac.new(self.key.encode(), f"{holder}/{job.metadata.uid}".encode(), hashlib.sha256).hexdigest()

    def operator_digest(self, job: Job) -> str:
        """Lets a coordinator recognise the operator, without being able to pose as it."""
        return wire.digest(self.token(job, "operator"))


def labels(job: Job, role: str | None = None) -> dict[str, str]:
    return {names.JOB_LABEL: job.name, names.UID_LABEL: job.metadata.uid, **({names.ROLE_LABEL: role} if role else {})}


def metadata(job: Job, name: str, role: str | None = None) -> Object:
    owner = {"apiVersion": names.API_VERSION, "kind": names.KIND, "name": job.name, "uid": job.metadata.uid}
    return {
        "name": name,
        "namespace": job.metadata.namespace,
        "labels": labels(job, role),
        "ownerReferences": [{**owner, "controller": True, "blockOwnerDeletion": True}],
    }


def pod_metadata(job: Job, role: str, index: int, container: str, users: Object) -> Object:
    ours = metadata(job, names.pod(job.name, role, index), role)
    their_labels, their_annotations = users.get("labels", {}), users.get("annotations", {})
    # A mesh's proxy would sit between the ranks, and outlive them.
    no_mesh = {} if ISTIO_KEY in their_annotations else {ISTIO_KEY: "false"}
    return {
        **users,
        **ours,
        "labels": {**no_mesh, **their_labels, **ours["labels"]},
        "annotations": {**their_annotations, names.CONTAINER_ANNOTATION: container},
    }


def run_id(job: Job) -> str:
    return f"{job.name}-{job.metadata.uid}"


def expects_stock_handler(job: Job) -> bool:
    return job.spec.rendezvous.backend != "Managed" or not hook_can_load(job.spec.template.trainer, job.spec.launcher)


def port(number: int, protocol: str = "TCP") -> Object:
    """With the API server's default spelled out, so that a stored object compares equal to a new one."""
    return {"port": number, "protocol": protocol}


def variables(values: dict[str, object]) -> list[Object]:
    return [{"name": name, "value": str(value)} for name, value in values.items()]


def token_variable(job: Job) -> Object:
    return {"name": TOKEN_VARIABLE, "valueFrom": {"secretKeyRef": {"name": job.runtime_name, "key": "token"}}}


def runtime_volume(job: Job) -> Object:
    return {"name": RUNTIME_VOLUME, "configMap": {"name": job.runtime_name, "defaultMode": 0o555}}


def runtime_mount() -> Object:
    return {"name": RUNTIME_VOLUME, "mountPath": RUNTIME_PATH, "readOnly": True}


def provide_temporary_folder(pod_spec: Object, container: Object) -> None:
    """torchrun and torch need one. It is not mounted on /tmp, where it would hide the image's files."""
    mounted = {str(mount.get("mountPath")).rstrip("/") for mount in container["volumeMounts"]}
    has_one = mounted & {"/tmp", "/var/tmp"} or "TMPDIR" in [entry.get("name") for entry in container.get("env", [])]
    if container.get("securityContext", {}).get("readOnlyRootFilesystem") and not has_one:
        pod_spec["volumes"].append({"name": _TEMPORARY, "emptyDir": {}})
        container["volumeMounts"].append({"name": _TEMPORARY, "mountPath": f"/{_TEMPORARY}"})
        container["env"] = [*variables({"TMPDIR": f"/{_TEMPORARY}"}), *container.get("env", [])]


def keep_off(pod_spec: Object, nodes: list[str]) -> None:
    """A node has to match only one of the template's terms, so each term gets the new condition."""
    if nodes:
        affinity = pod_spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
        for term in required.setdefault("nodeSelectorTerms", [{}]):
            term["matchFields"] = [*term.get("matchFields", []), *_none_of(nodes)]


def _none_of(nodes: list[str]) -> list[Object]:
    return [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]


def steer_away(pod_spec: Object, nodes: list[str]) -> None:
    if nodes:
        affinity = pod_spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        preferences = affinity.setdefault("preferredDuringSchedulingIgnoredDuringExecution", [])
        preferences.append({"weight": 100, "preference": {"matchFields": _none_of(nodes)}})
