"""Puts archives on the job's claim, through a pod that lives only for that."""

import contextlib
import json
import re
import secrets

from elasticjob_api.client import JOB
from kubectl_elasticjob import in_pod
from kubectl_elasticjob.cluster.api import Api
from kubectl_elasticjob.cluster.execution import Execution
from kubectl_elasticjob.cluster.temporary_pod import temporary_pod, wait_until_running
from kubectl_elasticjob.errors import note
from kubectl_elasticjob.submission import transfer
from kubectl_elasticjob.submission.manifest import Request, archive_folder
from kubectl_elasticjob.submission.packing import Archive
from kubectl_elasticjob.submission.upload_pod import CONTAINER, LABEL, upload_pod
from kubectl_elasticjob.terminal.progress_bar import progress_bar
from kubectl_elasticjob.views.formatting import size

_START_SECONDS = 900  # for a new node, and the pull of a large image
_ARCHIVE_NAME = re.compile(r"[0-9a-f]{64}\.tar")


def upload(api: Api, request: Request, archives: list[Archive]) -> None:
    total, sent = sum(archive.size for archive in archives), 0
    with temporary_pod(api, upload_pod(request, secrets.token_hex(3)), LABEL) as pod:
        with progress_bar("Starting the upload pod", None):
            wait_until_running(api, pod, "uploads the files", _START_SECONDS)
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
