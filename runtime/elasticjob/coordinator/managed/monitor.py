"""Compares the ranks' summaries about once a second, and keeps what the operator should hear of the training."""

from __future__ import annotations

import math

from elasticjob.coordinator.health import slow_ranks, stalls, time_spent, wrong_results
from elasticjob.coordinator.health.culprits import describe, find_culprit
from elasticjob.coordinator.health.starting_over import StartingOver
from elasticjob.coordinator.managed.current_round import Round
from elasticjob.coordinator.managed.peers import Peers
from elasticjob.coordinator.managed.redone_steps import furthest
from elasticjob.protocol.messages import Intent, Note
from elasticjob.protocol.reasons import Reason
from elasticjob.protocol.summaries import Progress, RankSummary, Schedule, SlowRank
from elasticjob.protocol.text import shorten

_CHECK_SECONDS = 1.0
_QUICKEST_SECONDS, _SLOWEST_SECONDS = 5.0, 30.0  # between two reports of progress; a young job gets more of them


class Monitor:
    def __init__(self, now: float) -> None:
        self.progress: Progress | None = None
        self.schedule: Schedule | None = None
        self.starting_over = StartingOver()
        self._stalls, self._time = stalls.Stalls(), time_spent.TimeSpent(now)
        self._began, self._check_at, self._report_at = now, now, now
        self._step = self._last_step = 0
        self._step_seconds, self._loss = 0.0, ""
        self._forget_round()

    def _forget_round(self) -> None:
        self.slow_rank: SlowRank | None = None
        self._stall: Note | None = None
        self._wrong: list[Note] = []
        self._checks = wrong_results.NonFiniteRanks(), wrong_results.Replicas()
        self._has_counted_redone = self._has_seen_the_end = False
        self._stalls.begin_round()

    def on_round_end(self, last: Round) -> None:
        if last.hung_at is not None and not self._stall:
            self._time.move(last.hung_at - last.stalled_at, time_spent.STALLS)
        self.starting_over.on_round_end(furthest(last.steps.values()))
        self._forget_round()

    def on_steps_redone(self, steps: int | None) -> None:
        if steps and not self._has_counted_redone:
            self._has_counted_redone = True
            self._time.move(steps * self._step_seconds, time_spent.REDONE)

    @property
    def problems(self) -> list[Note]:
        return [*filter(None, [self._stall]), *self._wrong]

    def step(self, intent: Intent, current: Round, peers: Peers, spent_on: str, now: float) -> list[Note]:
        """Returns what it has just found of a wrong result."""
        is_stalled = self._stall is not None and current.is_running
        kind = time_spent.STALLS if is_stalled else spent_on
        self._time.count(kind, now, self.slow_rank.percent if self.slow_rank else 0)
        is_final = current.has_succeeded and not self._has_seen_the_end
        self._has_seen_the_end |= is_final
        found: list[Note] = []
        if current.is_running and (is_final or now >= self._check_at):
            self._check_at = now + _CHECK_SECONDS
            if ranks := current.summaries(peers):
                found = self._check_results(intent, current, ranks, now)
                self._check_speed(current, peers, ranks, now)
        if self._step and (is_final or (now >= self._report_at and not self._has_seen_the_end)):
            self._report_at = now + min(max((now - self._began) / 20, _QUICKEST_SECONDS), _SLOWEST_SECONDS)
            rate = 1 / self._step_seconds if kind == time_spent.USEFUL and self._step_seconds > 1e-6 else 0.0
            self.progress = Progress(self._step, self._last_step, rate, self._loss, self._time.totals())
        return found

    def _check_results(self, intent: Intent, current: Round, ranks: list[RankSummary], now: float) -> list[Note]:
        found = []
        start = ranks[0].start if all(rank.taken for rank in ranks) or ranks[0].taken > 4 else None
        if start and (note := self.starting_over.check(start, ranks, current.number, intent.saved_step)):
            self._time.move((self.starting_over.lost_steps or 0) * self._step_seconds, time_spent.REDONE)
            found.append(note)
        notes = [each.check(ranks, now, current.has_succeeded) for each in self._checks]
        known = {note.reason: note for note in self._wrong}  # each keeps its first words
        self._wrong = [known.get(note.reason, note) for note in notes if note]
        if lead := next((rank for rank in ranks if rank.taken), None):
            self._step = self.starting_over.step_of(lead)
            self._step_seconds, self._loss = lead.step_seconds or self._step_seconds, lead.loss[:16] or self._loss
            self.schedule = lead.schedule or self.schedule
            self._last_step = lead.schedule.last_step if lead.schedule else self._last_step
        return found + [note for note in self._wrong if note.reason not in known]

    def _check_speed(self, current: Round, peers: Peers, ranks: list[RankSummary], now: float) -> None:
        working = current.summaries(peers, without=current.finished)
        seconds = self._stalls.check(working, now) if working else 0.0
        if not seconds:
            self._stall, current.stall_seen_at = None, math.inf
        elif not self._stall:
            current.stall_seen_at = min(current.stall_seen_at, now)
            if stacks := current.stacks(peers, current.stall_seen_at, now):
                current.stall_seen_at, culprit = math.inf, find_culprit(stacks)
                self._time.move(seconds, time_spent.STALLS)
                after = f" after step {self._step}" * bool(self._step)
                advice = (culprit.reason or Reason.STALLED).entry.advice
                sentence, _, listing = describe(culprit, stacks).partition("\n")
                sentence += f" Rank {culprit.rank} is in {current.pod_of(culprit.rank, peers)}." * bool(culprit.reason)
                self._stall = Note(
                    Reason.STALLED, shorten(f"Training has stalled{after}. {sentence} {advice}\n{listing}", 2000)
                )
        slow = None if seconds else slow_ranks.slowest(ranks, self.slow_rank.rank if self.slow_rank else None)
        if not slow:
            self.slow_rank = None
        elif not self.slow_rank or self.slow_rank.rank != slow[0] or abs(self.slow_rank.percent - slow[1]) >= 10:
            self.slow_rank = SlowRank(slow[0], current.pod_of(slow[0], peers), slow[1])
