"""An Event about a job."""

from datetime import datetime

from elasticjob_operator.api import names
from elasticjob_operator.api.base import Object
from elasticjob_operator.api.job import Job

_COMPONENT = "elasticjob"


def event(job: Job, reason: str, message: str, warning: bool, now: datetime) -> Object:
    meta, time = job.metadata, now.strftime("%Y-%m-%dT%H:%M:%SZ")
    about = {"apiVersion": names.API_VERSION, "kind": names.KIND, "name": meta.name, "namespace": meta.namespace}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        # Timestamps hold whole seconds, so within one the name gives the order.
        "metadata": {"name": f"{meta.name}.{round(now.timestamp() * 1e6):x}", "namespace": meta.namespace},
        "involvedObject": {**about, "uid": meta.uid},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message,
        "source": {"component": _COMPONENT},
        "reportingComponent": _COMPONENT,
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    }
