"""`retry`, `suspend` and `resume`, and what they and `run` print after they have changed a job."""

from http import HTTPStatus

import click

from elasticjob_api import Object, names
from elasticjob_api.client import JOB
from kubectl_elasticjob.cluster.api import Api, Refused
from kubectl_elasticjob.cluster.jobs import get_job, list_pods
from kubectl_elasticjob.commands.logs import Format, logs
from kubectl_elasticjob.errors import JOB_FAILED, PluginError, warn
from kubectl_elasticjob.logs.merging import LogFilter
from kubectl_elasticjob.options import MAX_LOG_REQUESTS, Target
from kubectl_elasticjob.terminal import output
from kubectl_elasticjob.views.snapshot import Snapshot

_TRIES = 10


def retry(target: Target, name: str, follow: bool, as_json: bool) -> int:
    api = Api(target)
    job = get_job(api, name)
    earlier_pods = frozenset(pod["metadata"]["uid"] for pod in (list_pods(api, job) if follow else []))
    job = _increase_attempt(api, job)
    announce(job, "retried", follow, as_json)
    return follow_to_end(api, name, as_json, earlier_pods) if follow else 0


def _increase_attempt(api: Api, first: Object) -> Object:
    """Each write of status changes the version too, so a conflict counts only if someone else has retried."""
    name, job = first["metadata"]["name"], first
    for _ in range(_TRIES):
        patch = {
            "metadata": {"resourceVersion": job["metadata"]["resourceVersion"]},
            "spec": {"attempt": _attempt(job) + 1, "suspend": False},
        }
        try:
            return api.merge(JOB, api.namespace, name, patch, fieldValidation="Strict")
        except Refused as refusal:
            if refusal.code != HTTPStatus.CONFLICT:
                raise
        job = get_job(api, name)
        if (job["metadata"]["uid"], _attempt(job)) != (first["metadata"]["uid"], _attempt(first)):
            raise PluginError(f'someone else has just retried or replaced ElasticJob "{name}"')
    raise PluginError(f'ElasticJob "{name}" keeps changing; try again')


def _attempt(job: Object) -> int:
    return int(job["spec"].get("attempt", 0))


def set_suspended(target: Target, name: str, suspended: bool, as_json: bool) -> None:
    api = Api(target)
    before = Snapshot(get_job(api, name))
    done = "suspended" if suspended else "resumed"
    if before.has_ended:
        ended = before.status.phase.lower()
        raise PluginError(f'ElasticJob "{name}" has {ended}, and cannot be {done}; to run it again, use retry')
    job = api.merge(JOB, api.namespace, name, {"spec": {"suspend": suspended}})
    unchanged = before.job.spec.suspend == suspended
    announce(job, f"{done} (no change)" if unchanged else done, follow=False, as_json=as_json)


def announce(job: Object, done: str, follow: bool, as_json: bool) -> None:
    if as_json:
        output.show_json(job, indent=None if follow else 2)
    else:
        click.echo(f"{names.KIND.lower()}.{names.GROUP}/{job['metadata']['name']} {done}", err=follow)


def follow_to_end(api: Api, name: str, as_json: bool, earlier_pods: frozenset[str] = frozenset()) -> int:
    """Returns the exit code."""
    wanted = LogFilter(without=earlier_pods, with_history=False)
    last = logs(api, name, wanted, Format(as_json), follow=True, most_pods=MAX_LOG_REQUESTS)
    for warning in last.status.warnings or []:
        warn(f"{warning.reason}: {warning.message}. {warning.advice}")
    if failed := last.status.holding("Failed"):
        warn(f"the job has failed: {failed.message}")
    return JOB_FAILED if failed else 0
