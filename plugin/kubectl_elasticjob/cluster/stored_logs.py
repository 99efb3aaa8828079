"""Reads the copies of logs that are on a job's volume."""

import base64
import contextlib
import json
import secrets
import zlib
from collections.abc import Collection

from elasticjob_api import names
from elasticjob_api.log_volume import LogVolume, log_volume
from kubectl_elasticjob import in_pod
from kubectl_elasticjob.cluster.api import Api
from kubectl_elasticjob.cluster.execution import Execution
from kubectl_elasticjob.cluster.temporary_pod import temporary_pod, wait_until_running
from kubectl_elasticjob.errors import PluginError
from kubectl_elasticjob.logs.reader_pod import CONTAINER, LABEL, reader_pod
from kubectl_elasticjob.terminal.progress_bar import progress_bar
from kubectl_elasticjob.views.snapshot import Snapshot

_START_SECONDS = 120
_ANY_PYTHON = ["sh", "-c", 'exec "$(command -v python || echo python3)" "$@"']
Copies = dict[str, dict[int, bytes]]  # each pod's files, by their numbers


def read_copies(api: Api, snapshot: Snapshot, indexes: Collection[int], tail: int | None) -> Copies | None:
    """None if the job keeps no copies. Only its own user may read a copy, and each role may run as another."""
    job, copies = snapshot.job, Copies()
    volumes = {name: logs for name, role in job.spec.roles.items() if (logs := log_volume(job, role.template))}
    if not volumes:
        return None
    role = list(volumes)[-1]
    while True:
        logs = volumes.pop(role)
        order = {"folder": logs.folder, "indexes": sorted(indexes), "tail": -1 if tail is None else tail}
        read, denied = _read_as(role, api, snapshot, logs, order)
        copies |= read
        roles = [pod.removeprefix(f"{job.name}-").rpartition("-")[0] for pod in denied]
        if not (role := next((each for each in roles if each in volumes), "")):
            break
        indexes = [names.index_of(pod) for pod in denied]
    if denied and not copies:
        raise PluginError(f"the copy of {denied[0]} belongs to another user than the one that the job now runs as")
    return copies


def _read_as(
    role: str, api: Api, snapshot: Snapshot, logs: LogVolume, order: dict[str, object]
) -> tuple[Copies, list[str]]:
    """A worker that runs is the quickest way to the volume."""
    job = snapshot.job
    workers = [pod for pod in snapshot.workers.values() if pod.role == role and pod.is_running and not pod.deleted_by]
    if workers and not snapshot.has_ended:
        with contextlib.suppress(PluginError):  # it may have ended meanwhile
            return _ask(api, workers[0].name, workers[0].container, order)
    with temporary_pod(api, reader_pod(job, job.spec.roles[role].template, logs, secrets.token_hex(3)), LABEL) as pod:
        with progress_bar("Starting a pod that reads the older logs", None):
            wait_until_running(api, pod, "reads the older logs", _START_SECONDS)
        return _ask(api, pod, CONTAINER, order)


def _ask(api: Api, pod: str, container: str, order: dict[str, object]) -> tuple[Copies, list[str]]:
    """Also returns the pods whose copies it may not read."""
    copies: Copies = {}
    # The command's first word becomes the shell's $0.
    with contextlib.closing(Execution(api, pod, container, [*_ANY_PYTHON, *in_pod.command("read_logs")])) as reader:
        reader.write(json.dumps(order).encode() + b"\n")
        try:
            while "pod" in (message := json.loads(reader.read_line())):
                files = copies.setdefault(message["pod"], {})
                files[message["number"]] = zlib.decompress(base64.b64decode(message["data"]))
        except (ValueError, zlib.error):
            raise PluginError(f"the answer of pod {pod} is damaged") from None
    if "error" in message:
        raise PluginError(message["error"])
    return copies, message["denied"]
