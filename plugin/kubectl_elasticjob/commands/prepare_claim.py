"""What `run` does on the claim before it creates a job, through one temporary pod."""

import contextlib
import secrets
from collections.abc import Iterator

from elasticjob_api import Object
from kubectl_elasticjob.cluster import folder_users, submitting
from kubectl_elasticjob.cluster.api import Api
from kubectl_elasticjob.cluster.temporary_pod import temporary_pod, wait_until_running
from kubectl_elasticjob.cluster.upload import upload
from kubectl_elasticjob.cluster.work_folder import WorkFolder
from kubectl_elasticjob.errors import PluginError, note, warn
from kubectl_elasticjob.submission import earlier_work
from kubectl_elasticjob.submission.earlier_work import Start
from kubectl_elasticjob.submission.manifest import Request
from kubectl_elasticjob.submission.packing import Payload
from kubectl_elasticjob.submission.upload_pod import LABEL, upload_pod
from kubectl_elasticjob.terminal.progress_bar import progress_bar

_START_SECONDS = 900  # for a new node, and the pull of a large image
_OPTIONAL_START_SECONDS = 30
_RESUMING = (Start.RESUME, Start.REPLACE)


def prepare_claim(api: Api, request: Request, payload: Payload, start: Start, old: Object | None) -> None:
    folder_users.check_unused(api, request, will_move=start is Start.FRESH)
    if start in _RESUMING and not payload.archives:
        # Only the record needs the pod, and the old job may fill the quota.
        with _warning_if_unrecorded(), _pod(api, request, _OPTIONAL_START_SECONDS) as pod:
            _prepare(api, pod, request, payload, start, old)
    else:
        advice = "" if payload.archives else "; --resume needs no such pod, and takes up whatever the folder holds"
        with _pod(api, request, _START_SECONDS, advice) as pod:
            _prepare(api, pod, request, payload, start, old)


def _prepare(api: Api, pod: str, request: Request, payload: Payload, start: Start, old: Object | None) -> None:
    folder = WorkFolder(api, pod, str(request.checkpoints))
    command = earlier_work.command_of(request, payload, api.namespace)
    if start is Start.ASK:
        folder_users.wait_for_leaving_pods(api, request)
    earlier_work.check(request, start, folder.look(), command)
    if payload.archives:
        upload(api, pod, request, payload.archives)
    if start is Start.FRESH:
        _set_aside(api, request, folder, old)
    with _warning_if_unrecorded():
        folder.record(command)


def _set_aside(api: Api, request: Request, folder: WorkFolder, old: Object | None) -> None:
    folder_users.check_unused(api, request, will_move=True)  # again, since a pull or an upload may take long
    if old:
        submitting.delete(api, old)
    with submitting.saying_what_is_left(old):
        folder_users.wait_for_leaving_pods(api, request)
        if folder.look().has_work:
            note(f"the earlier work is now in {folder.set_aside()} on claim {request.claim}")


@contextlib.contextmanager
def _pod(api: Api, request: Request, seconds: float, advice: str = "") -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        try:
            pod = stack.enter_context(temporary_pod(api, upload_pod(request, secrets.token_hex(3)), LABEL))
            with progress_bar("Starting a pod on the claim", None):
                wait_until_running(api, pod, "prepares the claim", seconds)
        except PluginError as error:
            raise PluginError(f"cannot look into claim {request.claim}: {error.message}{advice}") from None
        yield pod


@contextlib.contextmanager
def _warning_if_unrecorded() -> Iterator[None]:
    try:
        yield
    except PluginError as error:
        warn(f"this command is not recorded on the claim, so give --resume or --fresh next time: {error.message}")
