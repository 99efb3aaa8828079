"""What a job owns besides its pods: its token, its ConfigMaps and its Service."""

import base64

from elasticjob.protocol.settings import CONTROL_PORT, STORE_PORT
from elasticjob_api import Object, names
from elasticjob_api.job import Job
from elasticjob_operator.resources import common

_PORTS = {"tcp-c10d": STORE_PORT, "tcp-control": CONTROL_PORT}


def token_secret(job: Job, config: common.Config) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": common.metadata(job, job.runtime_name),
        "immutable": True,
        "stringData": {"token": config.token(job, names.WORKER)},
    }


def runtime_config_map(job: Job, files: dict[str, bytes]) -> Object:
    """Immutable, so an operator upgrade never mixes runtime versions inside a job."""
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": common.metadata(job, job.runtime_name),
        "immutable": True,
        "binaryData": {name: base64.b64encode(content).decode() for name, content in files.items()},
    }


def last_lines_config_map(job: Job) -> Object:
    name = names.last_lines(job.name, job.metadata.uid)
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": common.metadata(job, name)}


def rendezvous_service(job: Job) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": common.metadata(job, names.service(job.name)),
        "spec": {
            "selector": common.labels(job, names.COORDINATOR),
            "ports": [{"name": name, "targetPort": port, **common.port(port)} for name, port in _PORTS.items()],
        },
    }
