"""Fails a job whose result is certainly wrong. A restart would only go on from the same weights."""

from elasticjob.protocol.messages import View
from elasticjob.protocol.reasons import Reason
from elasticjob_operator.policy.events import sentences
from elasticjob_operator.policy.values import End, Observation


def check(observed: Observation, view: View) -> End | None:
    tolerated = set[str](observed.job.spec.failure_policy.tolerate or [])
    if Reason.SCHEDULE_CHANGED in tolerated:  # an earlier end is such a change
        tolerated.add(Reason.NOTHING_TRAINED)
    for note in view.wrong:
        if (reason := Reason.named(note.reason)) and reason not in tolerated:
            way_out = f"If that is intended, add {reason} to failurePolicy.tolerate"
            return End(
                reason, sentences(note.message, _last_checkpoint(observed, reason), reason.entry.advice, way_out)
            )
    return None


def _last_checkpoint(observed: Observation, reason: Reason) -> str:
    """After the other reasons, the newest save may be a wrong one, so rank 0 has named an earlier one itself."""
    if not observed.job.spec.checkpoint_dir:
        return "The job has no checkpointDir, so ElasticJob has kept no checkpoint"
    if reason is Reason.NO_GRADIENT_EXCHANGE:
        return "A checkpoint from after that step holds the work of only one rank"
    last = observed.status.last_checkpoint
    return f"The last checkpoint is {last.path}" if last and reason is Reason.NOTHING_TRAINED else ""
