"""Which run of the job this is. A new run begins after a suspension, a retry or a change of template."""

import hashlib
import json
from datetime import datetime

from elasticjob.protocol.reasons import Reason
from elasticjob.protocol.settings import STORE_PORT
from elasticjob_api import names
from elasticjob_api.job import Job
from elasticjob_api.spec import Spec
from elasticjob_api.status import Status
from elasticjob_operator.policy.conditions import clear_condition, remove_condition, set_not_running
from elasticjob_operator.policy.events import Event, normal
from elasticjob_operator.policy.values import Stage


def current_run(job: Job, now: datetime) -> tuple[Stage, Status, list[Event]]:
    spec, status, events = job.spec, _for_this_generation(job), []
    if _wants_another_attempt(job):
        status = _next_attempt(status, now)
        events.append(normal(Reason.RETRYING, "The job runs again, and its count of restarts begins at 0"))
    if status.completion_time:
        return Stage.FINISHED, status, events
    if spec.suspend or (spec.attempt not in (None, status.ledger.attempt) and status.start_time):
        return Stage.STOPPING, status, events
    if status.holds("Suspended"):
        events.append(normal("Resumed", "The job was resumed"))
    return Stage.ACTIVE, _started(job, status, now), events


def _for_this_generation(job: Job) -> Status:
    status, generation = job.status.editable(), job.metadata.generation
    status.observed_generation = generation
    # `kubectl wait` ignores a condition that is about an earlier generation.
    status.conditions = [each.model_copy(update={"observed_generation": generation}) for each in status.conditions]
    status.selector = f"{names.JOB_LABEL}={job.name},{names.ROLE_LABEL}={names.WORKER}"
    status.rendezvous.endpoint = job.spec.rendezvous.endpoint or f"{job.host}:{STORE_PORT}"
    return status


def _template_digest(spec: Spec) -> str:
    text = "".join(json.dumps(part.to_json(), sort_keys=True) for part in [spec.template, *(spec.groups or [])])
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _wants_another_attempt(job: Job) -> bool:
    spec, status = job.spec, job.status
    if status.observed_generation in (None, job.metadata.generation):
        return False
    has_new_template = status.ledger.template_digest not in ("", _template_digest(spec))
    is_corrected = status.holds("Failed") and has_new_template and not spec.suspend
    return is_corrected or spec.attempt not in (None, status.ledger.attempt)


def _next_attempt(before: Status, now: datetime) -> Status:
    # A finished job's coordinator has closed the rendezvous. Any other job's stays, so that its pods can drain.
    status = before.after_run() if before.completion_time else before.editable()
    status.ledger = ledger = status.ledger.without_any_worker()
    status.phase, status.restarts, status.conditions = "Pending", 0, []
    status.first_failure = status.last_failure = status.rendezvous.last_closed = None
    status.completion_time = ledger.hold_until = None
    ledger.moved_for = ""
    ledger.failed_starts, ledger.coordinator_crashes, ledger.reported_notes = 0, 0, []
    set_not_running(status, now, Reason.RETRYING, "the last attempt's pods are stopping")
    return status


def _started(job: Job, before: Status, now: datetime) -> Status:
    digest = _template_digest(job.spec)
    # The template differs if the job was suspended, edited and resumed while the operator was down.
    is_new_run = before.holds("Suspended") or before.ledger.template_digest not in ("", digest)
    status = before.after_run() if is_new_run else before.editable()
    ledger = status.ledger
    ledger.template_digest, ledger.attempt = digest, job.spec.attempt or 0
    if ledger.script_digest != (script_digest := f"{digest}.{ledger.attempt}"):
        # What the user has changed is not the harm of a resize. The learning rate is still compared.
        ledger.schedule = ledger.schedule and ledger.schedule.model_copy(update={"world_size": 0})
        ledger.script_digest, ledger.last_mistake, status.warnings = script_digest, "", None
    if job.spec.resize.attach is not None:
        ledger.first_replicas = ledger.first_replicas or job.spec.fit(job.spec.replicas)
    elif not ledger.next_pod_index:
        ledger.attaches = job.spec.rendezvous.backend == "Managed"
    clear_condition(status, now, "Suspended", "Resumed")
    if status.start_time is None:
        status.start_time = now.replace(microsecond=0)  # Kubernetes keeps whole seconds
        remove_condition(status, "Running")
    return status
