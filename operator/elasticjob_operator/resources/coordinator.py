"""The coordinator's pod."""

from collections.abc import Sequence

from elasticjob.protocol.settings import CONTROL_PORT, STORE_PORT, variable
from elasticjob_api import Object, names
from elasticjob_api.job import Job
from elasticjob_operator.resources import common
from elasticjob_operator.resources.coordinator_nodes import coordinator_placement

_RESOURCES = {"requests": {"cpu": "50m", "memory": "256Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}
_COMMAND = "exec `command -v python || echo python3` -m elasticjob.coordinator"
# What a pod needs to be admitted beside the workers, and to pull and run their image.
_FROM_THE_POD = ("securityContext", "imagePullSecrets", "serviceAccountName", "priorityClassName")
_FROM_THE_CONTAINER = ("securityContext", "imagePullPolicy")
_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
_KEEP_THE_NODE = {_SAFE_TO_EVICT: "false", "karpenter.sh/do-not-disrupt": "true"}


def _pick(source: Object, keys: tuple[str, ...]) -> Object:
    return {key: source[key] for key in keys if key in source}


def coordinator_pod(
    job: Job, index: int, avoid_nodes: list[str], config: common.Config, worker_nodes: Sequence[str] = ()
) -> Object:
    template, trainer = job.spec.template.spec.to_json(), job.spec.template.trainer.to_json()
    chosen = job.spec.rendezvous.coordinator.to_json()
    digest = config.operator_digest(job)
    settings: dict[str, object] = {
        variable("run_id"): common.run_id(job),
        variable("operator_digest"): digest,
        "NVIDIA_VISIBLE_DEVICES": "void",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": 1,
    }
    if job.spec.rendezvous.endpoint:
        settings[variable("etcd_endpoint")] = job.spec.rendezvous.endpoint
    is_stock = common.expects_stock_handler(job)
    if is_stock:
        settings[variable("expects_stock")] = 1
    container = {
        **_pick(trainer, _FROM_THE_CONTAINER),
        "name": names.COORDINATOR,
        "image": chosen.get("image", trainer["image"]),
        "command": [*common.LAUNCH, "sh", "-c", _COMMAND],
        "env": [*common.variables(settings), common.token_variable(job)],
        "ports": [{"name": "c10d", "containerPort": STORE_PORT}, {"name": "control", "containerPort": CONTROL_PORT}],
        "resources": chosen.get("resources", _RESOURCES),
        "volumeMounts": [common.runtime_mount()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec = {
        **_pick(template, _FROM_THE_POD),
        **coordinator_placement(job.spec, worker_nodes),
        **_pick(chosen, ("nodeSelector", "affinity", "tolerations", "priorityClassName")),
        "containers": [container],
        "volumes": [common.runtime_volume(job)],
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 2,
    }
    common.provide_temporary_folder(spec, container)
    common.steer_away(spec, avoid_nodes)
    holds_the_store = is_stock and not job.spec.rendezvous.endpoint
    annotations = {
        _SAFE_TO_EVICT: "true",
        **_pick(job.spec.template.to_json().get("metadata", {}).get("annotations", {}), tuple(_KEEP_THE_NODE)),
        **(_KEEP_THE_NODE if holds_the_store else {}),
        **chosen.get("annotations", {}),
        names.DIGEST_ANNOTATION: digest,
    }
    users = {"labels": chosen.get("labels", {}), "annotations": annotations}
    metadata = common.pod_metadata(job, names.COORDINATOR, index, names.COORDINATOR, users)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
