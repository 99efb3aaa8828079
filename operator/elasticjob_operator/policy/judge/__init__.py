"""Phase 2: decides what was the job's own fault, and whether the job has succeeded or failed."""

from dataclasses import replace

from elasticjob.protocol.reasons import Reason
from elasticjob_operator.policy import losses
from elasticjob_operator.policy.judge import closures, exits, faults, nodes, preflight, results, success
from elasticjob_operator.policy.values import Observation, Stage, Verdict


def judge(observed: Observation) -> Verdict:
    status, view = observed.status, observed.view
    unchanged = Verdict(status.ledger, status.restarts, status.last_failure, status.rendezvous.last_closed)
    unchanged = replace(unchanged, avoided_nodes=status.avoided_nodes or [])
    if observed.stage is not Stage.ACTIVE:
        return unchanged
    end, warnings = preflight.check(observed)
    if end or view is None:  # only the coordinator knows which pods were in a round
        return replace(unchanged, end=end, events=warnings)

    if end := results.check(observed, view):
        return replace(unchanged, end=end, events=warnings)

    finish = success.check(observed, view)
    # An exit means nothing by itself while the round may be finishing, or before we know who closed the rendezvous.
    can_judge_exits = not (finish or success.is_finishing(observed, view) or observed.cluster.logs_to_come)
    closure = closures.check(observed, view, can_judge_exits)
    lost, exit_faults = exits.check(observed, view) if can_judge_exits and closure.is_open else ({}, [])
    counted = faults.count(observed, [*faults.from_coordinator(observed, view), *exit_faults])

    ledger, end, events = counted.ledger.model_copy(), counted.end or closure.end, [*counted.events]
    ledger.reopened, closed = closure.reopened, closure.records
    if end and end.failure is Reason.RESTARTS_EXHAUSTED and counted.last_failure:
        closed = closures.with_spent_budget(observed, closed, counted.last_failure.pod)
    elif finish and not end:
        ledger.workers, end = finish.workers, finish.end
        closed, events = [*closed, *finish.closures], [*events, *finish.events]
    elif not end:
        ledger, disrupted = losses.remove_lost(observed.pods.with_ledger(ledger), lost, counted.restarts, observed.now)
        events += disrupted
    last_closed = closed[-1] if closed else unchanged.last_closed
    events = [*warnings, *map(closures.event, closed), *events]
    verdict = replace(counted, ledger=ledger, last_closed=last_closed, end=end, events=events)
    verdict = replace(verdict, avoided_nodes=unchanged.avoided_nodes)
    return verdict if end or finish else nodes.check(observed, verdict)
