"""Compares the ranks' summaries about once a second, and keeps what the operator should hear of the training."""

from __future__ import annotations

from elasticjob.coordinator.health import slow_ranks, starting, time_spent, wrong_results
from elasticjob.coordinator.health.early_end import EarlyEnd
from elasticjob.coordinator.health.starting_over import StartingOver
from elasticjob.coordinator.managed.current_round import Round
from elasticjob.coordinator.managed.peers import Peers
from elasticjob.coordinator.managed.redone_steps import furthest
from elasticjob.coordinator.managed.stall_watch import StallWatch
from elasticjob.protocol.messages import Intent, Note, Resumed
from elasticjob.protocol.reasons import Reason
from elasticjob.protocol.summaries import Progress, RankSummary, Schedule, SlowRank

_CHECK_SECONDS = 1.0
_QUIET_START_SECONDS, _WHEREABOUTS_SECONDS = 55.0, 15.0  # before the first list of the ranks, and between two
_QUICKEST_SECONDS, _SLOWEST_SECONDS = 5.0, 30.0  # between two reports of progress; a young job gets more of them


class Monitor:
    def __init__(self, now: float) -> None:
        self.progress: Progress | None = None
        self.schedule: Schedule | None = None
        self.starting_over = StartingOver()
        self._early_end = EarlyEnd()
        self._stalls, self._time = StallWatch(), time_spent.TimeSpent(now)
        self._began, self._check_at, self._report_at = now, now, now
        self._step = self._last_step = 0
        self._step_seconds, self._loss = 0.0, ""
        self._forget_round()

    def _forget_round(self) -> None:
        self.slow_rank: SlowRank | None = None
        self._wrong: list[Note] = []
        self.certainly_wrong: list[Note] = []
        self.is_complete = False  # a round that took no step had none left
        self.whereabouts, self._whereabouts_at = "", 0.0
        self._is_under_way = self._has_left_loops = False
        self._non_finite, self._replicas = wrong_results.NonFiniteRanks(), wrong_results.Replicas()
        self._has_counted_redone = self._has_seen_the_end = False
        self._stalls.begin_round()

    def on_round_end(self, last: Round) -> None:
        if last.hung_at is not None and not self._stalls.note:
            self._time.move(last.hung_at - last.stalled_at, time_spent.STALLS)
        self.starting_over.on_round_end(furthest(last.steps.values()))
        self._early_end.on_round_end(furthest(last.steps.values()), self._has_left_loops or bool(last.finished))
        self._forget_round()

    def is_starting(self, current: Round) -> bool:
        return current.is_running and current.reached < Resumed.STEP and not (self._is_under_way or current.finished)

    def on_steps_redone(self, steps: int | None) -> None:
        if steps and not self._has_counted_redone:
            self._has_counted_redone = True
            self._time.move(steps * self._step_seconds, time_spent.REDONE)

    @property
    def problems(self) -> list[Note]:
        return [*filter(None, [self._stalls.note]), *self._wrong]

    def step(self, intent: Intent, current: Round, peers: Peers, spent_on: str, now: float) -> list[Note]:
        """Returns what it has just found of a wrong result."""
        is_stalled = self._stalls.note is not None and current.is_running
        kind = time_spent.STALLS if is_stalled else spent_on
        self._time.count(kind, now, self.slow_rank.percent if self.slow_rank else 0)
        is_final = current.has_succeeded and not self._has_seen_the_end
        self._has_seen_the_end |= is_final
        found: list[Note] = []
        if current.is_running and (is_final or now >= self._check_at):
            self._check_at = now + _CHECK_SECONDS
            if ranks := current.summaries(peers):
                found = self._check_results(intent, current, ranks, now)
                self._check_start(current, ranks, now)
                self._check_stall(current, peers, ranks, now)
                self._check_speed(current, peers, ranks)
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
        notes = [each.check(ranks, now, current.has_succeeded) for each in (self._non_finite, self._replicas)]
        notes.append(self._check_end(intent, current, ranks))
        known = {note.reason: note for note in self._wrong}  # each keeps its first words
        self._wrong = [known.get(note.reason, note) for note in notes if note]
        self.certainly_wrong = self._certain(ranks, current.has_succeeded)
        current.keeps_checkpoint = self._replicas.began_apart
        self._has_left_loops = any(rank.has_left_loops for rank in ranks)
        if lead := next((rank for rank in ranks if rank.taken), None):
            self._step = self.starting_over.step_of(lead)
            self._step_seconds, self._loss = lead.step_seconds or self._step_seconds, lead.loss[:16] or self._loss
            self.schedule = lead.schedule or self.schedule
            self._last_step = lead.schedule.last_step if lead.schedule else self._last_step
        return found + [note for note in self._wrong if note.reason not in known]

    def _check_end(self, intent: Intent, current: Round, ranks: list[RankSummary]) -> Note | None:
        if not (current.has_succeeded and ranks[0].schedule) or any(rank.taken for rank in ranks):
            return None
        before, lead = self.schedule or intent.schedule, ranks[0]
        self.is_complete = self._early_end.is_complete(before, lead)
        self._step = lead.step if lead.is_numbered else self.starting_over.reached or self._step
        return self._early_end.check(before, lead)

    def _certain(self, ranks: list[RankSummary], is_final: bool) -> list[Note]:
        """The job's end would cut short the copy of its last good checkpoint, so that comes first."""
        if (last_good := ranks[0].last_good) is None and not is_final:
            return []
        if {rank.non_finite for rank in ranks} - {""} == {"gradients"}:
            last_good = "The weights are still finite, so the newest checkpoint is good"
        is_certain: dict[str, bool] = {
            Reason.NON_FINITE: wrong_results.stays_non_finite(ranks, is_final),
            Reason.NOTHING_TRAINED: True,
        }
        certain = [note for note in self._wrong if is_certain.get(note.reason, self._replicas.is_certain)]
        return [Note(note.reason, ". ".join(filter(None, [note.message, last_good]))) for note in certain]

    def _check_start(self, current: Round, ranks: list[RankSummary], now: float) -> None:
        self._is_under_way |= not all(rank.is_starting for rank in ranks)
        is_due = now >= max(current.started_at + _QUIET_START_SECONDS, self._whereabouts_at + _WHEREABOUTS_SECONDS)
        if is_due and self.is_starting(current):
            self.whereabouts, self._whereabouts_at = starting.list_whereabouts(ranks), now

    def _check_stall(self, current: Round, peers: Peers, ranks: list[RankSummary], now: float) -> None:
        opening = "Training has stalled" + f" after step {self._step}" * bool(self._step)
        opening = "The script is stuck before its first step" if self.is_starting(current) else opening
        self._time.move(self._stalls.check(current, peers, ranks, opening, now), time_spent.STALLS)

    def _check_speed(self, current: Round, peers: Peers, ranks: list[RankSummary]) -> None:
        slow = None if self._stalls.note else slow_ranks.slowest(ranks, self.slow_rank.rank if self.slow_rank else None)
        if not slow:
            self.slow_rank = None
        elif not self.slow_rank or self.slow_rank.rank != slow[0] or abs(self.slow_rank.percent - slow[1]) >= 10:
            self.slow_rank = SlowRank(slow[0], current.pod_of(slow[0], peers), slow[1])
