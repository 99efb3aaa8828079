"""Keeps the signs that a job's result may be wrong. It finds those that need a memory of earlier runs."""

from datetime import datetime

from elasticjob.protocol.messages import Note, View
from elasticjob.protocol.reasons import Reason, is_about_result
from elasticjob.protocol.schedules import changes, differ
from elasticjob.protocol.summaries import Schedule
from elasticjob_api.status import Status
from elasticjob_api.training_status import ResultWarning, SeenSchedule
from elasticjob_operator.policy.events import Event, one_message, warning, with_advice

_BATCH_TOLERANCE = 0.1  # a fixed global batch that the ranks divide with rounding
_WITH_ADVICE = 6  # to keep status small


def with_warnings(before: Status, view: View, now: datetime) -> tuple[Status, list[Event]]:
    """The first warning of each kind stays, since the harm began there. The others have only their Events."""
    status, seen, schedule = before.editable(), before.ledger.schedule, view.schedule
    own = list(
        filter(None, [_resize_harm(seen, schedule), _ignored_rate(seen, schedule), _nothing_trained(before, view)])
    )
    for note in [*view.notes, *own]:
        reason, kept = Reason.named(note.reason), status.warnings or []
        if reason and is_about_result(reason) and all(each.reason != reason for each in kept):
            message, time = one_message(note.message), now.replace(microsecond=0)
            advice = reason.entry.advice if len(kept) < _WITH_ADVICE else "See its Event."
            new = ResultWarning(time=time, reason=reason.value, message=message, advice=advice)
            status.warnings = [*kept, new]
    if schedule:
        status.ledger.schedule = SeenSchedule(
            global_batch=schedule.global_batch,
            last_step=schedule.last_step,
            learning_rate=f"{schedule.learning_rate:g}",
            world_size=schedule.world_size,
            scheduler=one_message(schedule.scheduler)[:200],
            epoch_length=schedule.epoch_length * schedule.rate_follows_steps,
        )
    return status, [warning(note.reason, with_advice(note.message, note.reason)) for note in own]


def _nothing_trained(status: Status, view: View) -> Note | None:
    sizes = [entry.world_size for entry in status.history[-2:]]
    is_known = Reason.NOTHING_TRAINED in {note.reason for note in view.notes} | {
        w.reason for w in status.warnings or []
    }
    if is_known or not (view.finish and view.finish.trained_nothing and len(set(sizes)) == 2):
        return None
    return Note(
        Reason.NOTHING_TRAINED,
        f"The script exited 0 without training after the world size went from {sizes[0]} to {sizes[1]}. If its last "
        "step depends on the world size (epochs, as with num_train_epochs), it may have stopped early",
    )


def _resize_harm(old: SeenSchedule | None, new: Schedule | None) -> Note | None:
    if not (old and new and differ(old.world_size, new.world_size, 0)):
        return None
    found = [] if new.is_kept else changes(old.as_schedule(), new)
    if differ(old.global_batch, new.global_batch, _BATCH_TOLERANCE):
        found.insert(0, f"the global batch from {old.global_batch} to {new.global_batch}")
    resize = f"The world size went from {old.world_size} to {new.world_size}"
    return Note(Reason.SCHEDULE_CHANGED, f"{resize}. That changed {', and '.join(found)}") if found else None


def _ignored_rate(old: SeenSchedule | None, new: Schedule | None) -> Note | None:
    if not (old and new and new.loaded_rate and differ(float(old.learning_rate), new.learning_rate)):
        return None
    if differ(old.world_size, new.world_size, 0):  # the script scales its rate, and the checkpoint keeps the schedule
        return None
    asked = f"The script now asks for a learning rate of {new.learning_rate:g}"
    return Note(Reason.LEARNING_RATE_IGNORED, f"{asked}, but its checkpoint has replaced that with {new.loaded_rate:g}")
