"""The job that `check` runs."""

import secrets
from dataclasses import replace
from typing import Any

from elasticjob_api import Object, names
from kubectl_elasticjob import in_pod
from kubectl_elasticjob.submission import manifest
from kubectl_elasticjob.submission.manifest import Request
from kubectl_elasticjob.submission.packing import Payload
from kubectl_elasticjob.submission.placement import Placement

SCRIPT = "check.py"
_SPARE_SECONDS = 60


def request_from(options: dict[str, Any]) -> Request:
    placement = Placement.pop_from(options)
    request = Request(f"check-{secrets.token_hex(3)}", SCRIPT, (), placement=placement, **options)
    manifest.check_usage(request, [])
    return request


def build(request: Request, namespace: str, seconds: int) -> tuple[list[Object], Object]:
    """Returns what the job owns, and the job."""
    arguments = [f"--gpus={request.gpus or 0}"]
    if request.claim:
        arguments.append(f"--files={manifest.CLAIM_PATH}/.{request.name}")
    # Under Auto, a resize this soon after the start would wait for the first imports, which a real job seldom does.
    request = replace(request, arguments=tuple(arguments), strategy="WarmRestart")
    payload = Payload(plain={SCRIPT: in_pod.source("check").encode()})
    owned, job = manifest.build(request, payload, namespace, "0")
    spec, pod = job["spec"], job["spec"]["template"]["spec"]
    del spec["launcher"]  # the hook must load into the image's own torchrun
    spec.pop("checkpointDir", None)
    pod["containers"][0]["command"] = ["torchrun", f"{manifest.FOLDER}/{SCRIPT}"]
    peers = {"matchLabels": {names.JOB_LABEL: request.name, names.ROLE_LABEL: names.WORKER}}
    apart = {"weight": 100, "podAffinityTerm": {"labelSelector": peers, "topologyKey": "kubernetes.io/hostname"}}
    pod["affinity"] = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [apart]}}
    spec["failurePolicy"] = {"maxRestarts": 0}
    # If the plugin is killed, the job still ends and disappears.
    spec |= {"activeDeadlineSeconds": seconds + _SPARE_SECONDS, "ttlSecondsAfterFinished": _SPARE_SECONDS}
    return owned, job
