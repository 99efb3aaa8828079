"""Puts archives on the job's claim, through a pod that mounts it."""

import contextlib
import json
import re

from elasticjob_api.client import JOB
from kubectl_elasticjob import in_pod
from kubectl_elasticjob.cluster.api import Api
from kubectl_elasticjob.cluster.execution import Execution
from kubectl_elasticjob.errors import note
from kubectl_elasticjob.submission import transfer
from kubectl_elasticjob.submission.manifest import Request, archive_folder
from kubectl_elasticjob.submission.packing import Archive
from kubectl_elasticjob.submission.upload_pod import CONTAINER
from kubectl_elasticjob.terminal.progress_bar import progress_bar
from kubectl_elasticjob.views.formatting import size

_ARCHIVE_NAME = re.compile(r"[0-9a-f]{64}\.tar")


def upload(api: Api, pod: str, request: Request, archives: list[Archive]) -> None:
    total, sent = sum(archive.size for archive in archives), 0
    with progress_bar("Sending", total) as advance:
        for archive in archives:
            used = [*_archives_in_use(api), *(own.name for own in archives)]
            with contextlib.closing(Execution(api, pod, CONTAINER, in_pod.command("receive"))) as receiver:
                if transfer.send(archive, archive_folder(api.namespace), used, receiver, advance):
                    sent += archive.size
    note(f"sent {size(sent)} to claim {request.claim}" + (f"; it had {size(total - sent)} already" * (sent < total)))


def _archives_in_use(api: Api) -> set[str]:
    """A job that has ended counts too, since it can be retried."""
    jobs = api.list_all(JOB)["items"]
    return set(_ARCHIVE_NAME.findall(json.dumps([job["spec"] for job in jobs])))
