"""Keeps one working coordinator. Replacing it costs a managed job nothing, so doubt is reason enough."""

from elasticjob_operator.policy import lifecycle
from elasticjob_operator.policy.draft import Draft
from elasticjob_operator.policy.pods import Pod

_SILENT_SECONDS = 3  # on top of the heartbeat timeout, which it takes to notice
_SILENT_UNDER_STOCK_SECONDS = 30  # stock agents die with their store
_UNACKNOWLEDGED_SECONDS = 10
_UNREADY_SECONDS = 15
_RETRY_SECONDS = (5, 10, 30, 60, 300)


def is_needed(draft: Draft) -> bool:
    """After the job's end, it stays to tell the workers, and after a suspension until they have drained."""
    if draft.finished:
        return any(pod.may_run and pod.started and not pod.deleted_by for pod in draft.workers.values())
    return not draft.spec.suspend or draft.status.start_time is not None


def keep(draft: Draft) -> None:
    pod, name = draft.coordinator, draft.coordinator_name
    if pod is None and not draft.ledger.coordinator_seen:
        while draft.coordinator_name in draft.seen.pods:  # left by an earlier job of the same name
            draft.ledger.coordinator += 1
        return
    draft.ledger.coordinator_seen = True
    if why := _why_replace(draft, pod):
        lifecycle.replace_coordinator(draft)
        draft.tell("CoordinatorReplaced", f"{name} {why}, so {draft.coordinator_name} takes over")


def _why_replace(draft: Draft, pod: Pod | None) -> str:
    if pod is None or pod.deleted_by:
        return "was deleted"
    if not pod.may_run:
        retry = _RETRY_SECONDS[min(draft.ledger.coordinator, len(_RETRY_SECONDS) - 1)]
        crashed_young = not (pod.disruption and pod.started) and not _was_up(draft)
        return "" if crashed_young and not draft.has_passed(pod.created, retry) else "ended"
    if pod.operator_digest != draft.seen.operator_digest:
        return "knows another key than the operator's"
    if pod.unacknowledged_since and draft.has_passed(pod.unacknowledged_since, _UNACKNOWLEDGED_SECONDS):
        return f"was never taken up by node {pod.node}"
    outage = draft.seen.outage
    if outage is None:
        return ""
    patience = _SILENT_UNDER_STOCK_SECONDS if draft.status.rendezvous.handler == "C10d" else _SILENT_SECONDS
    # One that we have never reached may be behind a firewall, and so would its successor.
    if outage.was_up and draft.has_passed(outage.since, patience):
        return f"fell silent on node {pod.node}"
    if pod.started and not pod.ready and draft.has_passed(outage.since, _UNREADY_SECONDS):
        return f"was lost with node {pod.node}"
    return ""


def _was_up(draft: Draft) -> bool:
    return draft.view is not None or (draft.seen.outage is not None and draft.seen.outage.was_up)
