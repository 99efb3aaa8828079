"""Notices that a round is stuck, asks for its stacks, and says what they show."""

from __future__ import annotations

import math

from elasticjob.coordinator.health import stalls, starting
from elasticjob.coordinator.health.culprits import Culprit, describe, find_culprit
from elasticjob.coordinator.managed.current_round import Round
from elasticjob.coordinator.managed.peers import Peers
from elasticjob.protocol.messages import Note, Stack
from elasticjob.protocol.reasons import LATE_RANK, Reason
from elasticjob.protocol.summaries import RankSummary
from elasticjob.protocol.text import shorten

_MESSAGE_BYTES = 2000


class StallWatch:
    def __init__(self) -> None:
        self._stalls = stalls.Stalls()
        self.begin_round()

    def begin_round(self) -> None:
        self.note: Note | None = None
        self._look_again_at = 0.0
        self._stalls.begin_round()

    def check(self, current: Round, peers: Peers, ranks: list[RankSummary], opening: str, now: float) -> float:
        """Returns the length of a stall that it has just found, or 0. `opening` is the note's first sentence."""
        working = current.summaries(peers, without=current.finished)
        seconds = self._stalls.check(working, now) if working else 0.0
        if why := _why_they_cannot_meet(current, peers, ranks):
            self.note = self.note or _note(f"{opening}. {why}.\n{starting.list_whereabouts(ranks)}")
            return 0.0
        # All ranks may wait for a slow network. Only their stacks show whether they wait for each other.
        waited = stalls.all_wait(working) if working else 0.0
        if not (seconds or (waited and (self.note or now >= self._look_again_at))):
            self.note, current.stall_seen_at = None, math.inf
        elif not self.note:
            current.stall_seen_at = min(current.stall_seen_at, now)
            if stacks := current.stacks(peers, current.stall_seen_at, now):
                current.stall_seen_at, self._look_again_at, culprit = math.inf, now + waited, find_culprit(stacks)
                if seconds or culprit.reason not in (None, *LATE_RANK):
                    self.note = _note(f"{opening}. {_describe(culprit, stacks, current.pod_of(culprit.rank, peers))}")
                    return seconds or waited
        return 0.0


def _note(message: str) -> Note:
    return Note(Reason.STALLED, shorten(message, _MESSAGE_BYTES))


def _why_they_cannot_meet(current: Round, peers: Peers, ranks: list[RankSummary]) -> str:
    pod, place = next(iter(current.members.items()))
    if not (place and pod in peers):
        return ""
    return starting.why_they_cannot_meet(ranks, f"{place.master_address}:{place.master_port}", peers[pod].state.procs)


def _describe(culprit: Culprit, stacks: list[Stack], pod: str) -> str:
    sentence, _, listing = describe(culprit, stacks).partition("\n")
    sentence += f" Rank {culprit.rank} is in {pod}." * bool(culprit.reason)
    return f"{sentence} {(culprit.reason or Reason.STALLED).entry.advice}\n{listing}"
