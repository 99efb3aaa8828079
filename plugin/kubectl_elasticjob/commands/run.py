"""`run`: from a local script to a job."""

import contextlib
import secrets
from http import HTTPStatus

import click

from elasticjob_operator.api import names
from kubectl_elasticjob.cluster.api import Api, Refused
from kubectl_elasticjob.cluster.jobs import blame_missing_crd, jobs_path
from kubectl_elasticjob.commands.logs import Format, logs
from kubectl_elasticjob.errors import JOB_FAILED, PluginError, warn
from kubectl_elasticjob.logs.merging import Wanted
from kubectl_elasticjob.options import MAX_LOG_REQUESTS, Target
from kubectl_elasticjob.submission.manifest import Request, build, owned_by
from kubectl_elasticjob.terminal import output
from kubectl_elasticjob.views.overview import state_of
from kubectl_elasticjob.views.snapshot import Object


def run(target: Target, request: Request, files: dict[str, bytes], follow: bool, as_json: bool) -> int:
    api = Api(target)
    # A new name each time, since the ConfigMap of a job that was just deleted may still be there.
    job = _create(api, *build(request, files, api.namespace, secrets.token_hex(4)))
    if as_json:
        output.show_json(job, indent=None if follow else 2)
    else:
        click.echo(f"{names.KIND.lower()}.{names.GROUP}/{request.name} created", err=follow)
    if not follow:
        return 0
    last = logs(api, request.name, Wanted(), Format(as_json), follow=True, most_pods=MAX_LOG_REQUESTS)
    if last.holds("Failed"):
        warn(f"the job has failed: {state_of(last).message}")
    return JOB_FAILED if last.holds("Failed") else 0


def _create(api: Api, config_map: Object, job: Object) -> Object:
    """The job comes first, since its UID goes into the ConfigMap. It does not stay without its script."""
    name = job["metadata"]["name"]
    try:
        job = api.call("POST", jobs_path(api), job, fieldValidation="Strict")
    except Refused as refusal:
        blame_missing_crd(api, refusal)
        if refusal.code == HTTPStatus.CONFLICT:
            raise PluginError(f'ElasticJob "{name}" exists already; delete it, or give another --name') from None
        raise
    try:
        api.call("POST", api.path("configmaps"), owned_by(config_map, job))
    except BaseException:
        with contextlib.suppress(PluginError):
            api.call("DELETE", jobs_path(api, name), {"preconditions": {"uid": job["metadata"]["uid"]}})
        raise
    return job
