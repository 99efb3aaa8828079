"""Gang scheduling and queues."""

from elasticjob_operator.conversion.findings import Object
from elasticjob_operator.conversion.section import Section

_KUEUE_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


def convert_scheduling_policy(policy: Section) -> Object:
    """Gives the fields that it adds to the spec."""
    policy.drop("priorityClass", "set priorityClassName in the pod template instead")
    policy.drop_rest("no PodGroup is made, so pods are scheduled one by one and wait at the rendezvous")
    return {}


def convert_kueue_labels(labels: Section) -> None:
    """Of a job or a pod template. Labels that are left unread are kept."""
    if _KUEUE_QUEUE_LABEL in labels:
        labels.tell(_KUEUE_QUEUE_LABEL, "kept, but Kueue does not admit or suspend an ElasticJob as a whole")
