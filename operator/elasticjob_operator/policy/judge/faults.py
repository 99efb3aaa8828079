"""Counts each of the job's own faults once, and answers it with a restart or with the job's end."""

import signal
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime

from elasticjob.protocol.messages import View
from elasticjob.protocol.reasons import Reason
from elasticjob.protocol.text import count as count_of
from elasticjob_api.spec import FailurePolicy
from elasticjob_api.status import FirstFailure, LastFailure
from elasticjob_operator.policy import timers
from elasticjob_operator.policy.events import Event, describe_failure, one_message, warning
from elasticjob_operator.policy.judge import causes
from elasticjob_operator.policy.judge.causes import Fault
from elasticjob_operator.policy.judge.diagnosis import diagnose
from elasticjob_operator.policy.values import End, Observation, Verdict

_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}


def from_coordinator(observed: Observation, view: View) -> Iterator[Fault]:
    for fault in view.faults:
        cut, failure = observed.pods.describe_unreachable(view.unreachable), fault.failure
        reason = (Reason.PEER_UNREACHABLE if cut else Reason.HANG) if fault.hang else diagnose(failure, bool(cut))
        if reason is Reason.PEER_UNREACHABLE:
            failure = replace(failure, message=f"{failure.message}\n{cut}")
        yield Fault(fault.pod, fault.round, failure, reason, alike=fault.alike)


def count(observed: Observation, faults: Iterable[Fault]) -> Verdict:
    status, policy, ledger = observed.status, observed.job.spec.failure_policy, observed.status.ledger.model_copy()
    restarts, last, events, fault_node = status.restarts, status.last_failure, list[Event](), ""
    first, fault_error, has_followed = None, "", False
    for fault in (causes.with_context(observed, fault) for fault in faults):
        # The pods of one round share one fault. So do pods that were created together and never joined a round.
        is_new = fault.round > ledger.judged_round if fault.round else (fault.exited or 0) >= ledger.judged_below
        if not (is_new or fault.fails_job_as):
            continue
        ledger.judged_round, ledger.judged_below = max(ledger.judged_round, fault.round), ledger.next_pod_index
        if last and not first:
            first = FirstFailure(time=last.time, reason=last.reason, message=one_message(describe_failure(last)))
        last = _last_failure(fault, observed.now)
        action, what = _action_for(policy, last.exit_code), describe_failure(last)
        mistake, node = causes.mistake_digest(fault.failure), causes.suspect_node(observed, fault)
        is_repeated, ledger.last_mistake = mistake == ledger.last_mistake != "", mistake
        if end := _end(fault, last, action, policy, restarts, is_repeated):
            return Verdict(ledger, restarts, last, None, end, events, first_failure=first)
        error, step = causes.error_digest(fault.failure), causes.step_digest(fault.failure)
        is_second = restarts and node == ledger.suspect_node and not step == ledger.suspect_step != ""
        if error == ledger.moved_for:  # the job has left a node for this error, and has met it again
            has_followed = True
        elif is_second and node and action != "Ignore":
            fault_node, fault_error = node, error
        ledger.suspect_node, ledger.suspect_step = node, step
        if action == "Ignore":
            events.append(warning(last.reason, f"Restarting for free, by an Ignore rule. {what}"))
        else:
            restarts += 1
            events.append(warning(last.reason, f"Restart {restarts} of {policy.max_restarts}. {what}"))
        if fault.exited is not None:
            ledger.hold_until = timers.backoff(observed.now, restarts)
    verdict = Verdict(ledger, restarts, last, None, None, events, first_failure=first)
    return replace(verdict, fault_node=fault_node, fault_error=fault_error, has_followed=has_followed)


def spent_budget(policy: FailurePolicy) -> str:
    return f"The job has reached its limit of {count_of(policy.max_restarts, 'restart')}"


def _end(
    fault: Fault, last: LastFailure, action: str | None, policy: FailurePolicy, restarts: int, is_repeated: bool
) -> End | None:
    what = describe_failure(last)
    if fault.fails_job_as or fault.reason.entry.fatal:
        return End(fault.fails_job_as or fault.reason, what)
    if action == "FailJob":
        return End(Reason.FAILURE_RULE, f"A FailJob rule matches exit code {last.exit_code}. {what}")
    if action != "Ignore" and restarts >= policy.max_restarts:
        return End(Reason.RESTARTS_EXHAUSTED, f"{spent_budget(policy)}. {what}")
    if action is None and is_repeated:
        return End(Reason.REPEATED_ERROR, f"The same error came twice at the same step, so the job ends. {what}")
    return None


def _action_for(policy: FailurePolicy, exit_code: int | None) -> str | None:
    """None if no rule names the exit code."""
    for rule in policy.rules or []:
        codes = rule.on_exit_codes
        if exit_code is not None and (exit_code in codes.values) == (codes.operator == "In"):
            return rule.action
    return None


def _last_failure(fault: Fault, now: datetime) -> LastFailure:
    rank, code = fault.failure.rank, fault.failure.exit_code
    cause = (fault.reason is Reason.HANG and Reason.named(fault.failure.reason)) or fault.reason
    return LastFailure(
        time=now.replace(microsecond=0),
        pod=fault.pod,
        rank=rank if rank >= 0 else None,
        round=fault.round or None,
        reason=fault.reason.value,
        exit_code=(128 - code if code < 0 else code) or None,
        signal=_SIGNAL_NAMES.get(-code),
        message=fault.failure.message,
        detail=one_message(fault.failure.detail) or None,
        advice=cause.entry.advice or None,
    )
