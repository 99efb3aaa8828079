"""The short-lived pod through which `run` looks at the claim, and sends files to it."""

from dataclasses import replace

from elasticjob_api import Object, names
from kubectl_elasticjob.submission.manifest import CLAIM_MOUNT, GPU, Request, claim_volume
from kubectl_elasticjob.submission.placement import Toleration

LABEL = f"{names.GROUP}/upload"
CONTAINER = "upload"
_LIFE_SECONDS = 3 * 3600  # ends a pod whose plugin was killed
_RESOURCES = {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "256Mi"}}


def upload_pod(request: Request, suffix: str) -> Object:
    """It uses the job's image, so that it writes as the job's user."""
    placement = request.placement
    if request.gpus:  # clusters add this toleration only to pods that ask for a GPU
        placement = replace(placement, tolerations=(*placement.tolerations, Toleration(GPU, effect="NoSchedule")))
    container = {
        "name": CONTAINER,
        "image": request.image,
        "command": ["python", "-I", "-c", f"import time; time.sleep({_LIFE_SECONDS})"],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "resources": _RESOURCES,
        "volumeMounts": [CLAIM_MOUNT],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": f"{request.name}-upload-{suffix}", "labels": {LABEL: request.name, **placement.labels}},
        "spec": {
            **placement.pod_fields,
            "containers": [container],
            "volumes": [claim_volume(request)],
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": 2,  # in which a receiver that was cut off removes its partial file
        },
    }
