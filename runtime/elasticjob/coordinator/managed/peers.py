"""The agents that have reported to the coordinator, and which of them are still connected."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container

from elasticjob.protocol.messages import FINISHED_FRAME, NO_ANSWER_FRAME, AgentState, Intent, Phase, Stack
from elasticjob.protocol.summaries import Summary

_RECONNECT_SECONDS = 0.25  # a live agent reconnects within this time after a reset
_STALL_SECONDS = 1.0  # a longer gap between two steps means that the coordinator itself was not running


@dataclasses.dataclass
class Peer:
    state: AgentState
    seen_at: float
    waiting_since: float
    dropped_at: float = math.inf
    idle_seconds: float = 0.0
    summary: Summary | None = None

    def mark_seen(self, now: float) -> None:
        self.seen_at, self.dropped_at = now, math.inf

    def update(self, state: AgentState, now: float) -> None:
        """Stores a state. It converts the failure's time to our clock, because the clocks of nodes differ."""
        if state.failure:
            failure = dataclasses.replace(state.failure, at=now - (state.clock - state.failure.at))
            state = dataclasses.replace(state, failure=failure)
        if state.phase is not self.state.phase or (state.master_port and not self.state.master_port):
            self.waiting_since, self.idle_seconds = now, 0.0
        self.state = state
        self.mark_seen(now)

    def is_in_round(self, round_number: int) -> bool:
        return self.state.assignment is not None and self.state.assignment.round == round_number

    def holds_work_of(self, round_number: int) -> bool:
        return self.is_in_round(round_number) and self.state.phase is Phase.RUNNING and self.state.holds_work

    def has_stopped(self, round_number: int) -> bool:
        state = self.state
        return state.phase is Phase.LEFT or (state.phase is Phase.WAITING and state.ended >= round_number)

    def lost_at(self) -> float:
        return self.seen_at if self.dropped_at == math.inf else self.dropped_at

    def is_departing(self) -> bool:
        return self.state.phase in (Phase.LEAVING, Phase.LEFT)

    def has_dropped(self, now: float) -> bool:
        return now >= self.dropped_at + _RECONNECT_SECONDS

    def is_connected(self, now: float, timeout: float) -> bool:
        return self.dropped_at == math.inf and now - self.seen_at < timeout

    def stacks(self) -> list[Stack]:
        first = self.state.assignment.first_rank if self.state.assignment else 0
        instead = FINISHED_FRAME if self.state.phase is Phase.FINISHED else NO_ANSWER_FRAME
        return self.state.stacks or [Stack(first + local, [instead]) for local in range(self.state.procs)]


class Peers(dict[str, Peer]):
    def __init__(self, now: float) -> None:
        self.listening_since = self._stepped_at = now

    def discount_own_stall(self, now: float) -> None:
        gap, self._stepped_at = now - self._stepped_at, now
        for peer in self.values() if gap > _STALL_SECONDS else ():
            peer.seen_at = min(now, peer.seen_at + gap)

    def forget_gone(self, intent: Intent, members: Container[str]) -> None:
        for pod in self.keys() - intent.pods.keys():
            if pod not in members and self[pod].dropped_at != math.inf:
                del self[pod]

    def silent_seconds(self, pod: str, now: float) -> float:
        return now - (self[pod].seen_at if pod in self else self.listening_since)

    def connected(self, now: float, timeout: float) -> dict[str, Peer]:
        return {pod: peer for pod, peer in self.items() if peer.is_connected(now, timeout)}
