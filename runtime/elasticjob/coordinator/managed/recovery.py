"""Rebuilds an earlier coordinator's last round, from status and from what its members report."""

from __future__ import annotations

from elasticjob.coordinator.managed.current_round import NO_ROUND, Round
from elasticjob.coordinator.managed.peers import Peers
from elasticjob.coordinator.rounds.history import RoundHistory
from elasticjob.protocol.messages import Intent, Member


def recover_round(known: Round, history: RoundHistory, intent: Intent, peers: Peers, now: float) -> Round:
    """`known` is what the last call returned."""
    claims = {pod: peer.state.assignment for pod, peer in peers.items() if peer.state.assignment}
    number = max([intent.saved_round, history.number, *(assignment.round for assignment in claims.values())])
    if number > history.number:
        saved = intent.saved_members if intent.saved_round == number else []
        known = Round(number, len(saved), now, recovered=True)
        known.members = dict.fromkeys(member.pod for member in saved)
        history.adopt(number, saved)
    if known is NO_ROUND:
        return known
    arrivals = {pod: claim for pod, claim in claims.items() if claim.round == number and not known.members.get(pod)}
    if arrivals:
        merged = {**known.members, **arrivals}
        index = {pod: claim.index if claim else place for place, (pod, claim) in enumerate(merged.items())}
        known.members = dict(sorted(merged.items(), key=lambda item: index[item[0]]))
        known.size = max(len(merged), *(assignment.pods for assignment in arrivals.values()))
        procs = {member.pod: member.procs for member in history.members}
        procs.update((pod, peers[pod].state.procs) for pod in arrivals)
        history.adopt(number, [Member(pod, procs[pod]) for pod in known.members])
    return known if known.members else NO_ROUND  # no members means that the job was suspended
