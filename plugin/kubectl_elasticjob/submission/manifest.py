"""The job that `run` makes, the ConfigMap that carries its files, and the Secret that carries its variables."""

import base64
import json
import posixpath
import re
from dataclasses import astuple, dataclass, field
from pathlib import PurePath

import click

from elasticjob.protocol.settings import variable
from elasticjob.protocol.text import printable
from elasticjob_api import Object, names
from kubectl_elasticjob import in_pod
from kubectl_elasticjob.submission.credentials import is_setting
from kubectl_elasticjob.submission.packing import Payload
from kubectl_elasticjob.submission.placement import Placement

FOLDER = "/script"
CLAIM_PATH = "/checkpoints"
CLAIM_MOUNT = {"name": "checkpoints", "mountPath": CLAIM_PATH}
GPU = "nvidia.com/gpu"
NOTHING_IS_KEPT = "without --claim, nothing is kept: the job's checkpoints and its model are deleted with its pods"
_FOLDER_MOUNT = {"name": "folder", "mountPath": FOLDER}
_PACKED_PATH, _PACKED_KEY = "/packed", "project.tar.gz"


@dataclass(frozen=True)
class Request:
    name: str
    script: str  # its path under FOLDER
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
    placement: Placement = field(default_factory=Placement)

    @property
    def checkpoints(self) -> str | None:
        return self.claim and posixpath.normpath(self.checkpoint_dir or f"{CLAIM_PATH}/{self.name}")


def check_usage(request: Request, paths: list[str]) -> None:
    """Refuses options that do not fit together."""
    if not (request.min_replicas or 1) <= request.replicas <= (request.max_replicas or request.replicas):
        raise click.UsageError("--replicas must be between --min-replicas and --max-replicas")
    if request.checkpoint_dir and not request.claim:
        raise click.UsageError("--checkpoint-dir needs a --claim")
    if request.checkpoint_dir and not f"{posixpath.normpath(request.checkpoint_dir)}/".startswith(f"{CLAIM_PATH}/"):
        raise click.UsageError(f"--checkpoint-dir must be under {CLAIM_PATH}, where the claim is mounted")
    if (name := variable("checkpoint_dir")) in dict(request.env):
        raise click.UsageError(f"the job sets {name} itself; to choose the folder, give --claim and --checkpoint-dir")
    if not request.image.strip():
        raise click.UsageError("--image is empty")
    try:
        json.dumps([astuple(request), paths], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise click.UsageError("arguments, variables and the names of files must be UTF-8") from None


def name_for(script: str) -> str:
    words = re.sub("[^a-z0-9]+", "-", PurePath(script).stem.lower()).strip("-")
    return (words if words[:1].isalpha() else f"job-{words}")[: names.MAX_NAME_LENGTH].rstrip("-")


def archive_folder(namespace: str) -> str:
    """Claims of several namespaces may share a volume, and one namespace cannot see which archives another uses."""
    return f"{CLAIM_PATH}/.elasticjob-{namespace}"


def claim_volume(request: Request) -> Object:
    return {"name": "checkpoints", "persistentVolumeClaim": {"claimName": request.claim}}


def build(request: Request, payload: Payload, namespace: str | None, suffix: str) -> tuple[list[Object], Object]:
    """Returns the ConfigMap and the Secret, as far as they are needed, and the job."""
    owned, labels, secret = [], {names.JOB_LABEL: request.name}, f"{request.name}-env-{suffix}"
    volumes: list[Object] = [{"name": "folder", "emptyDir": {}}]
    if files := {_PACKED_KEY: payload.packed} if payload.packed else payload.plain:
        metadata = _present(name=f"{request.name}-script-{suffix}", namespace=namespace, labels=labels)
        keys = {path: _key(index, path) for index, path in enumerate(files)}
        owned.append(_config_map(metadata, {keys[path]: data for path, data in files.items()}))
        items = [{"key": key, "path": path} for path, key in keys.items()]
        volumes.append({"name": "script", "configMap": {"name": metadata["name"], "items": items}})
    if data := _secret_data(request, payload):
        metadata = _present(name=secret, namespace=namespace, labels=labels)
        owned.append({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data})
    if payload.credentials:
        items = [{"key": _key(index, path), "path": path} for index, path in enumerate(payload.credentials)]
        volumes.append({"name": "credentials", "secret": {"secretName": secret, "items": items}})
    if request.claim:
        volumes.append(claim_volume(request))
    pod = _present(
        initContainers=[] if payload.plain else [_unpacker(request, payload)],
        containers=[_container(request, payload, secret)],
        volumes=volumes,
        **request.placement.pod_fields,
    )
    spec = _present(
        replicas=request.replicas,
        minReplicas=request.min_replicas,
        maxReplicas=request.max_replicas,
        nprocPerNode=request.nproc_per_node,
        launcher="Operator",  # torchrun would take some of the script's arguments for its own flags and macros
        checkpointDir=request.checkpoints,
        resize=_present(strategy=request.strategy),
        template={"spec": pod},
    )
    metadata = _present(name=request.name, namespace=namespace, labels=request.placement.labels)
    return owned, {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "spec": spec}


def owned_by(body: Object, job: Object) -> Object:
    owner = {"apiVersion": names.API_VERSION, "kind": names.KIND, **{k: job["metadata"][k] for k in ("name", "uid")}}
    return {**body, "metadata": {**body["metadata"], "ownerReferences": [owner]}}


def _config_map(metadata: Object, entries: dict[str, bytes]) -> Object:
    texts = {key: text for key, data in entries.items() if (text := _as_text(data)) is not None}
    binary = {key: base64.b64encode(data).decode() for key, data in entries.items() if key not in texts}
    return _present(apiVersion="v1", kind="ConfigMap", metadata=metadata, immutable=True, data=texts, binaryData=binary)


def _secret_data(request: Request, payload: Payload) -> dict[str, str]:
    """A file's key begins with a digit, which no variable's name does."""
    entries = {name: value.encode() for name, value in request.env if not is_setting(name)}
    entries |= {_key(index, path): data for index, (path, data) in enumerate(payload.credentials.items())}
    return {key: base64.b64encode(data).decode() for key, data in entries.items()}


def _unpacker(request: Request, payload: Payload) -> Object:
    """Gives each pod a copy of its own, which the script may write to."""
    source: Object = {"name": "script", "mountPath": _PACKED_PATH}
    paths = [f"{_PACKED_PATH}/{_PACKED_KEY}"]
    if payload.archives:
        source = CLAIM_MOUNT
        paths = [f"{archive_folder('$(NAMESPACE)')}/{archive.name}" for archive in payload.archives]
    return _present(
        name="unpack",
        image=request.image,
        command=[_literal(word) for word in in_pod.command("unpack")],
        args=[FOLDER, *paths],
        env=[{"name": "NAMESPACE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}],
        resources=_present(limits=_present(cpu=request.cpu, memory=request.memory)),  # a quota may demand them
        volumeMounts=[dict(_FOLDER_MOUNT), dict(source)],
        terminationMessagePolicy="FallbackToLogsOnError",
    )


def _variables(request: Request) -> dict[str, str]:
    """Python puts only the script's own folder on its path, which may not be the project's root."""
    variables = dict(request.env)
    if "/" in request.script:
        variables["PYTHONPATH"] = ":".join(filter(None, [FOLDER, variables.get("PYTHONPATH")]))
    return variables


def _variable(name: str, value: str, secret: str) -> Object:
    if is_setting(name):
        return {"name": name, "value": _literal(value)}
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": name}}}


def _container(request: Request, payload: Payload, secret: str) -> Object:
    # Each is mounted separately into an empty folder, so that the script can also write beside them.
    mounts = [dict(_FOLDER_MOUNT)]
    for top in dict.fromkeys(path.partition("/")[0] for path in payload.plain):
        mounts.append({"name": "script", "mountPath": f"{FOLDER}/{top}", "subPath": top})
    for path in payload.credentials:
        mounts.append({"name": "credentials", "mountPath": f"{FOLDER}/{path}", "subPath": path})
    if request.claim:
        mounts.append(dict(CLAIM_MOUNT))
    limits = _present(**{"cpu": request.cpu, "memory": request.memory, GPU: request.gpus})
    return _present(
        name="trainer",
        image=request.image,
        command=["python", "-u", _literal(f"{FOLDER}/{request.script}")],
        args=[_literal(argument) for argument in request.arguments],
        workingDir=FOLDER,
        env=[_variable(name, value, secret) for name, value in _variables(request).items()],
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
