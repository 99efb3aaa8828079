"""A worker pod: the user's template, wired to the job's rendezvous."""

from elasticjob.settings import MAX_PODS, STOCK_HANDLER_OPTIONS, STORE_PORT, variable
from elasticjob_operator.api import names
from elasticjob_operator.api.base import Object
from elasticjob_operator.api.job import Job
from elasticjob_operator.resources import common

# The stock agent spends one on each lost peer too, and its own default is none.
_STOCK_MAX_RESTARTS = 10
_DEFAULT_GRACE_SECONDS = 30


def worker_pod(job: Job, index: int, avoid_nodes: list[str]) -> Object:
    template, trainer_name = job.spec.template.to_json(), job.spec.template.trainer.name
    spec = template["spec"]
    trainer = next(container for container in spec["containers"] if container["name"] == trainer_name)

    spec["restartPolicy"] = "Never"
    if spec.get("hostNetwork"):
        spec.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    if "serviceAccountName" not in spec:
        spec.setdefault("automountServiceAccountToken", False)
    common.steer_away(spec, avoid_nodes)

    volumes, mounts = spec.setdefault("volumes", []), trainer.setdefault("volumeMounts", [])
    if not spec.get("hostIPC") and not any(str(mount.get("mountPath")).rstrip("/") == "/dev/shm" for mount in mounts):
        volumes.append({"name": "elasticjob-shm", "emptyDir": {"medium": "Memory"}})
        mounts.append({"name": "elasticjob-shm", "mountPath": "/dev/shm"})
    if trainer.get("command"):
        volumes.append(common.runtime_volume(job))
        mounts.append(common.runtime_mount())
        trainer["command"] = [*common.LAUNCH, *trainer["command"]]

    theirs = trainer.get("env", [])
    overridden = {str(entry.get("name")) for entry in theirs}
    ours = [*_hook_variables(job, index, spec), *_torchrun_variables(job, trainer)]
    trainer["env"] = [entry for entry in ours if entry["name"] not in overridden] + theirs

    metadata = common.pod_metadata(job, names.WORKER, index, trainer_name, template.get("metadata", {}))
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _pod_address(name: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}


def _hook_variables(job: Job, index: int, spec: Object) -> list[Object]:
    settings = {
        "pod": job.worker_name(index),
        "run_id": common.run_id(job),
        "backend": job.spec.rendezvous.backend,
        "coordinator_host": job.host,
        "grace_seconds": spec.get("terminationGracePeriodSeconds", _DEFAULT_GRACE_SECONDS),
        "nproc": job.spec.nproc_per_node,
        "strategy": job.spec.resize.strategy,
        "preload": ",".join(job.spec.resize.preload or []) or None,
        # The kubelet expands $(NAME) in a variable's value, and turns $$ into $.
        "checkpoint_dir": job.spec.checkpoint_dir and job.spec.checkpoint_dir.replace("$", "$$"),
    }
    plain = common.variables({variable(field): value for field, value in settings.items() if value is not None})
    return [*plain, _pod_address(variable("address")), common.token_variable(job)]


def _torchrun_variables(job: Job, trainer: Object) -> list[Object]:
    """Enough for the stock handler, where the hook cannot load."""
    limits = trainer.get("resources", {}).get("limits", {})
    gpus = next((amount for name, amount in limits.items() if name.endswith("/gpu") and str(amount) != "0"), 1)
    plain = common.variables(
        {
            "PET_RDZV_BACKEND": "c10d",
            "PET_RDZV_ENDPOINT": f"{job.host}:{STORE_PORT}",
            "PET_RDZV_ID": common.run_id(job),
            "PET_RDZV_CONF": ",".join(f"{key}={value}" for key, value in STOCK_HANDLER_OPTIONS.items()),
            "PET_NNODES": f"{job.spec.minimum}:{MAX_PODS + 1}",
            "PET_NPROC_PER_NODE": job.spec.nproc_per_node or gpus,
            "PET_MAX_RESTARTS": _STOCK_MAX_RESTARTS,
            "PET_MONITOR_INTERVAL": 0.1,
            # With sharing on, survivors never publish the master's address again, and a newcomer hangs.
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1,
        }
    )
    return [*plain, _pod_address("PET_LOCAL_ADDR")]
