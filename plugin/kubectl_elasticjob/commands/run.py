"""`run`: from a local script to a job."""

import secrets

from kubectl_elasticjob.cluster import submitting
from kubectl_elasticjob.cluster.api import Api
from kubectl_elasticjob.cluster.jobs import find_job
from kubectl_elasticjob.commands.lifecycle import announce, follow_to_end
from kubectl_elasticjob.errors import warn
from kubectl_elasticjob.options import Target
from kubectl_elasticjob.submission import replacing
from kubectl_elasticjob.submission.earlier_work import Start
from kubectl_elasticjob.submission.manifest import NOTHING_IS_KEPT, Request, build
from kubectl_elasticjob.submission.packing import Payload


def run(
    target: Target, request: Request, payload: Payload, start: Start, replace: bool, follow: bool, as_json: bool
) -> int:
    api = Api(target)
    old = find_job(api, request.name) if replace else None
    if old:
        request = replacing.keep_checkpoint_dir(request, old)
    # New names each time, since the objects of a job that was just deleted may still be there.
    owned, job = build(request, payload, api.namespace, secrets.token_hex(4))
    if old or request.claim:
        submitting.validate(api, owned, job, request.claim, may_exist=bool(old))
    if request.claim:
        from kubectl_elasticjob.commands.prepare_claim import prepare_claim

        prepare_claim(api, request, payload, start, old)
        for archive in payload.archives:
            archive.file.close()  # frees the disk, since --follow may go on for days
    if old:
        submitting.delete(api, old)
    with submitting.saying_what_is_left(old):
        job = submitting.create(api, owned, job)
    if old and (folder := replacing.checkpoints_left_behind(request, old)):
        warn(f"the new job does not use the old job's checkpoints in {folder}; they stay where they are")
    if not request.claim:
        warn(NOTHING_IS_KEPT)
    announce(job, "replaced" if old else "created", follow, as_json)
    return follow_to_end(api, request.name, as_json) if follow else 0
