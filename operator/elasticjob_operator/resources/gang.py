"""The PodGroup that makes a batch scheduler place the job's minimum at once, or not at all."""

from elasticjob_api import Object, names
from elasticjob_api.job import Job
from elasticjob_api.schedulers import SCHEDULERS, VOLCANO, Scheduler
from elasticjob_operator.resources import common

_TASK_ANNOTATION = "volcano.sh/task-spec"
_QUEUE_ANNOTATION = "scheduling.volcano.sh/queue-name"


def scheduler_of(job: Job) -> Scheduler | None:
    if job.spec.scheduling.gang != "Auto":
        return SCHEDULERS.get(job.spec.scheduling.gang)
    template = job.spec.template.to_json()
    named = next((each for each in SCHEDULERS.values() if each.name == template["spec"].get("schedulerName")), None)
    return None if named is None or named.key in template.get("metadata", {}).get(named.section, {}) else named


def _group_name(job: Job) -> str:
    return f"{job.name}-{job.metadata.uid[:8]}"


def pod_group(job: Job, scheduler: Scheduler) -> Object:
    needed = {**job.spec.group_sizes, names.WORKER: job.spec.smallest_round}
    spec: Object = {"minMember": sum(needed.values())}
    if scheduler is VOLCANO:
        template = job.spec.template.to_json()
        extras = {
            "queue": job.spec.scheduling.queue
            or template.get("metadata", {}).get("annotations", {}).get(_QUEUE_ANNOTATION),
            "priorityClassName": template["spec"].get("priorityClassName"),
            "minTaskMember": job.spec.groups and needed,
        }
        spec |= {field: value for field, value in extras.items() if value}
    metadata = common.metadata(job, _group_name(job))
    return {"apiVersion": scheduler.api_version, "kind": "PodGroup", "metadata": metadata, "spec": spec}


def enlist(job: Job, role: str, metadata: Object, spec: Object) -> None:
    """Puts a worker into the job's PodGroup and its Kueue queue."""
    for label in names.KUEUE_LABELS:
        if label in job.metadata.labels:
            metadata["labels"].setdefault(label, job.metadata.labels[label])
    if scheduler := scheduler_of(job):
        spec.setdefault("schedulerName", scheduler.name)
        metadata[scheduler.section][scheduler.key] = _group_name(job)
        if scheduler is VOLCANO:
            metadata["annotations"][_TASK_ANNOTATION] = role


def join_queue_group(job: Job, role: str, metadata: Object) -> None:
    ledger = job.status.ledger
    metadata["labels"][names.QUEUE_GROUP_LABEL] = job.queue_group(ledger.queue_group)
    metadata["annotations"] |= {
        "kueue.x-k8s.io/pod-group-total-count": str(sum(ledger.queue_places.values())),
        # Kueue's own hash covers the affinity, which differs for a replacement that avoids a node.
        "kueue.x-k8s.io/role-hash": role,
        # Once all of its pods have ended, the group gives up its quota. Otherwise it would outlive a deleted job.
        "kueue.x-k8s.io/retriable-in-group": "false",
    }
