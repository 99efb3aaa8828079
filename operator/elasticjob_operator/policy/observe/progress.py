"""Copies the coordinator's report of progress into status. The time adds up over all of a job's coordinators."""

import math
from datetime import datetime

from elasticjob.protocol.messages import View
from elasticjob.protocol.summaries import Progress
from elasticjob.protocol.text import printable
from elasticjob_api.status import Status
from elasticjob_api.training_status import ProgressStatus, SecondsSpent
from elasticjob_operator.policy import timers

_RECENT_VALUES = 30


def with_progress(before: Status, view: View, is_last: bool, now: datetime) -> Status:
    old, report = before.progress, view.progress
    is_known = old and report and (report.step, report.seconds) == (old.step, before.ledger.counted_seconds)
    if not report or is_known or (old and not is_last and now < timers.progress_update(before)):
        return before
    status, seconds = before.editable(), _seconds(before, report, now)
    rate = report.steps_per_second if math.isfinite(report.steps_per_second) else 0.0
    shown_rate, loss = f"{rate:.{3 if rate < 1000 else 6}g}", "".join(printable(report.loss).split())[:16]
    last_step = report.last_step if report.last_step >= report.step else None
    status.ledger.counted_seconds = report.seconds
    status.progress = ProgressStatus(
        time=now.replace(microsecond=0),
        step=report.step,
        last_step=last_step,
        steps_per_second=shown_rate if rate else None,
        seconds_left=round((last_step - report.step) / rate) if last_step and rate else None,
        loss=loss or None,
        useful_percent=round(100 * seconds["useful"] / max(1, sum(seconds.values()))),
        seconds=SecondsSpent(**seconds),
        recent_losses=_appended(old.recent_losses if old else None, loss),
        recent_rates=_appended(old.recent_rates if old else None, shown_rate),
    )
    return status


def _seconds(status: Status, report: Progress, now: datetime) -> dict[str, int]:
    old, counted, started = status.progress, status.ledger.counted_seconds, status.start_time or now
    seconds = dict(old.seconds if old else SecondsSpent())
    for kind in seconds:
        seconds[kind] = max(0, seconds[kind] + report.seconds.get(kind, 0) - counted.get(kind, 0))
    if not counted:  # no coordinator has counted the time before this one began
        since = max(old.time, started) if old else started
        kind = "useful" if old and old.steps_per_second and since > started else "waiting"
        seconds[kind] += max(0, int((now - since).total_seconds()) - sum(report.seconds.values()))
    return seconds


def _appended(values: str | None, value: str) -> str | None:
    return " ".join([*(values or "").split(), *value.split()][-_RECENT_VALUES:]) or None
