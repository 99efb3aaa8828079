"""Which workers the job wants. Their numbers are saved before any pod is made, so a stale cache doubles nothing."""

from elasticjob.text import count, name_some
from elasticjob_operator.policy import lifecycle
from elasticjob_operator.policy.draft import Draft


def note_births(draft: Draft) -> None:
    ledger = draft.ledger
    ledger.unborn -= draft.workers.keys()
    for index in sorted(ledger.unborn):
        if draft.job.worker_name(index) in draft.seen.pods:  # left by an earlier job of the same name
            draft.retire(index)
            _reserve(draft, 1)


def resize(draft: Draft) -> None:
    ledger, spec = draft.ledger, draft.spec
    before, ledger.replicas = ledger.replicas, spec.replicas
    target = spec.replicas
    if spec.rejoin.policy == "Never":
        target = min(target, len(ledger.workers) + max(0, spec.replicas - before))
        if target < spec.minimum:
            left = f"Only {count(target, 'pod')} of the {spec.minimum} needed can train"
            lifecycle.fail(draft, "BelowMinimum", f"{left}, and rejoin.policy Never replaces none")
            return

    if target > len(ledger.workers):
        added = name_some(_reserve(draft, target - len(ledger.workers)))
        if not before:
            draft.tell("Starting", f"Starting {count(target, 'pod')}: {added}")
        elif before < spec.replicas:
            draft.tell("Scaling", f"Replicas went from {before} to {spec.replicas}: adding {added}")
    elif target < len(ledger.workers):
        surplus = _least_useful(draft)[: len(ledger.workers) - target]
        for index in surplus:
            draft.retire(index)
        removed = name_some([draft.job.worker_name(index) for index in surplus])
        draft.tell("Scaling", f"Replicas went from {before} to {spec.replicas}: removing {removed}")


def _reserve(draft: Draft, number: int) -> list[str]:
    ledger = draft.ledger
    reserved: list[int] = []
    while len(reserved) < number:
        if draft.job.worker_name(ledger.next_pod_index) not in draft.seen.pods:
            reserved.append(ledger.next_pod_index)
        ledger.next_pod_index += 1
    ledger.workers |= set(reserved)
    ledger.unborn |= set(reserved)
    return [draft.job.worker_name(index) for index in reserved]


def _least_useful(draft: Draft) -> list[int]:
    """Pods that are not training come first, those that have not even started ahead of them; then the newest."""
    members = {member.pod for member in (draft.view or draft.status.rendezvous).members}

    def usefulness(index: int) -> tuple[bool, bool, bool, int]:
        pod = draft.workers.get(index)
        if pod is None or not pod.may_run:
            return False, False, False, -index
        return pod.name in members, index in draft.ledger.joined, pod.started, -index

    return sorted(draft.ledger.workers, key=usefulness)


def due_births(draft: Draft) -> list[int]:
    hold = draft.ledger.hold_until
    if hold and not draft.has_passed(hold, 0):
        return []
    if not draft.status.rendezvous.members:
        # After a suspension, the old pods may still be saving the checkpoint that the new ones will read.
        leaving = [pod for index, pod in draft.workers.items() if index not in draft.ledger.workers and pod.may_run]
        if any(pod.started and not (pod.deleted_by and draft.has_passed(pod.deleted_by, 0)) for pod in leaving):
            return []
    return sorted(draft.ledger.unborn)
