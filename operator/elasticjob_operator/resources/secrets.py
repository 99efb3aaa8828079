"""Tells a worker which of its variables and files come from Secrets, so that it can mask their values."""

import json
import posixpath
from collections.abc import Iterator

from elasticjob.protocol.settings import SECRET_MOUNTS_VARIABLE, SECRET_PREFIX
from elasticjob_api import Object

_SECRETS_STORE = "secrets-store.csi.k8s.io"


def point_out_secrets(pod_spec: Object, container: Object) -> None:
    """We may not read a Secret's keys. So each of its variables is given a second time, under a known prefix."""
    variables = [entry for entry in container.get("env", []) if "secretKeyRef" in (entry.get("valueFrom") or {})]
    sources = [source for source in container.get("envFrom", []) if "secretRef" in source]
    volumes = {volume.get("name"): volume for volume in pod_spec["volumes"]}
    paths = [path for mount in container["volumeMounts"] for path in _paths(mount, volumes.get(mount.get("name"), {}))]
    is_turned_off = any(entry.get("name") == SECRET_MOUNTS_VARIABLE for entry in container.get("env", []))
    if is_turned_off or not (variables or sources or paths):
        return
    container["env"] = [
        {"name": SECRET_MOUNTS_VARIABLE, "value": json.dumps(paths).replace("$", "$$")},
        *({**entry, "name": f"{SECRET_PREFIX}0_{entry.get('name')}"} for entry in variables),
        *container.get("env", []),
    ]
    for number, source in enumerate(sources, 1):
        container["envFrom"].append({**source, "prefix": f"{SECRET_PREFIX}{number}_{source.get('prefix', '')}"})


def _paths(mount: Object, volume: Object) -> Iterator[str]:
    top = str(mount.get("mountPath"))
    secrets = [each["secret"] for each in volume.get("projected", {}).get("sources", []) if "secret" in each]
    is_whole = bool(mount.get("subPath") or mount.get("subPathExpr")) or not all(each.get("items") for each in secrets)
    if "secret" in volume or volume.get("csi", {}).get("driver") == _SECRETS_STORE or (secrets and is_whole):
        yield top
    else:
        yield from (posixpath.join(top, str(item.get("path"))) for each in secrets for item in each["items"])
