"""The job that `run` makes, and the ConfigMap that carries its files."""

import base64
import re
from dataclasses import dataclass
from pathlib import PurePath

from elasticjob.text import printable
from elasticjob_operator.api import names
from kubectl_elasticjob.views.snapshot import Object

FOLDER = "/script"
CLAIM_PATH = "/checkpoints"


@dataclass(frozen=True)
class Request:
    name: str
    script: str
    arguments: tuple[str, ...]
    image: str
    replicas: int = 1
    min_replicas: int | None = None
    max_replicas: int | None = None
    nproc_per_node: int | str | None = None
    gpus: int | None = None
    cpu: str | None = None
    memory: str | None = None
    strategy: str | None = None
    env: tuple[tuple[str, str], ...] = ()
    env_from_secret: tuple[str, ...] = ()
    claim: str | None = None
    checkpoint_dir: str | None = None


def name_for(script: str) -> str:
    words = re.sub("[^a-z0-9]+", "-", PurePath(script).stem.lower()).strip("-")
    return (words if words[:1].isalpha() else f"job-{words}")[: names.MAX_NAME_LENGTH].rstrip("-")


def build(request: Request, files: dict[str, bytes], namespace: str | None, suffix: str) -> tuple[Object, Object]:
    """The ConfigMap and the job."""
    keys = {path: _key(index, path) for index, path in enumerate(files)}
    texts = {path: text for path, data in files.items() if (text := _as_text(data)) is not None}
    binary = {keys[path]: base64.b64encode(data).decode() for path, data in files.items() if path not in texts}
    carrier = f"{request.name}-script-{suffix}"
    config_map = _present(
        apiVersion="v1",
        kind="ConfigMap",
        metadata=_present(name=carrier, namespace=namespace, labels={names.JOB_LABEL: request.name}),
        immutable=True,
        data={keys[path]: text for path, text in texts.items()},
        binaryData=binary,
    )
    items = [{"key": key, "path": path} for path, key in keys.items()]
    volumes = [{"name": "folder", "emptyDir": {}}, {"name": "script", "configMap": {"name": carrier, "items": items}}]
    if request.claim:
        volumes.append({"name": "checkpoints", "persistentVolumeClaim": {"claimName": request.claim}})
    spec = _present(
        replicas=request.replicas,
        minReplicas=request.min_replicas,
        maxReplicas=request.max_replicas,
        nprocPerNode=request.nproc_per_node,
        launcher="Operator",  # torchrun would take some of the script's arguments for its own flags and macros
        checkpointDir=request.claim and (request.checkpoint_dir or f"{CLAIM_PATH}/{request.name}"),
        resize=_present(strategy=request.strategy),
        template={"spec": {"containers": [_container(request, list(files))], "volumes": volumes}},
    )
    metadata = _present(name=request.name, namespace=namespace)
    return config_map, {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "spec": spec}


def owned_by(config_map: Object, job: Object) -> Object:
    owner = {"apiVersion": names.API_VERSION, "kind": names.KIND, **{k: job["metadata"][k] for k in ("name", "uid")}}
    return {**config_map, "metadata": {**config_map["metadata"], "ownerReferences": [owner]}}


def _container(request: Request, paths: list[str]) -> Object:
    # One by one into an empty folder, so that the script can also write beside them, as it does at home.
    mounts = [{"name": "folder", "mountPath": FOLDER}]
    for top in dict.fromkeys(path.partition("/")[0] for path in paths):
        mounts.append({"name": "script", "mountPath": f"{FOLDER}/{top}", "subPath": top})
    if request.claim:
        mounts.append({"name": "checkpoints", "mountPath": CLAIM_PATH})
    limits = _present(**{"cpu": request.cpu, "memory": request.memory, "nvidia.com/gpu": request.gpus})
    return _present(
        name="trainer",
        image=request.image,
        command=["python", "-u", _literal(f"{FOLDER}/{request.script}")],
        args=[_literal(argument) for argument in request.arguments],
        workingDir=FOLDER,
        env=[{"name": name, "value": _literal(value)} for name, value in dict(request.env).items()],
        envFrom=[{"secretRef": {"name": name}} for name in request.env_from_secret],
        resources=_present(limits=limits),
        volumeMounts=mounts,
    )


def _literal(text: str) -> str:
    """The kubelet expands $(NAME), and turns $$ into $."""
    return text.replace("$", "$$")


def _key(index: int, path: str) -> str:
    return f"{index}-{re.sub('[^A-Za-z0-9._-]', '_', PurePath(path).name)[-200:]}"


def _as_text(data: bytes) -> str | None:
    text = data.decode(errors="ignore")
    return text if printable(text).encode() == data else None


def _present(**fields: object) -> Object:
    return {name: value for name, value in fields.items() if value}
