"""Makes a fault of a hang, or of an error that is only the symptom of ranks being out of step."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from elasticjob.coordinator.health.culprits import describe, find_culprit
from elasticjob.protocol.messages import Failure, Stack
from elasticjob.protocol.peer_errors import is_peer_failure, is_timeout
from elasticjob.protocol.reasons import LATE_RANK, Reason
from elasticjob.protocol.text import headline, shorten

_MESSAGE_BYTES = 2000


def is_symptom(failure: Failure) -> bool:
    return failure.reason == Reason.GLOO_ABORTED or is_peer_failure(failure)


def is_out_of_step(failure: Failure) -> bool:
    """Whether it is a symptom that no lost or failed peer can have caused."""
    return failure.reason == Reason.GLOO_ABORTED or is_timeout(failure.message)


def of_hang(stacks: Sequence[Stack], seconds: float) -> Failure:
    culprit = find_culprit(stacks)
    message = shorten(f"No progress for {seconds:g} s. {describe(culprit, stacks)}", _MESSAGE_BYTES)
    return Failure(culprit.rank, 0, message, reason=culprit.reason or "")


def of_symptom(symptom: Failure, stacks: Sequence[Stack]) -> Failure | None:
    """It keeps the symptom's exit code, which the failure policy's rules look at."""
    culprit = find_culprit(stacks)
    if not culprit.reason or (symptom.reason == Reason.SWAP_FAILED and not is_timeout(symptom.message)):
        return None
    message = f"{describe(culprit, stacks)}\nThe error of rank {symptom.rank} was: {headline(symptom.message)}"
    step = next(stack.step for stack in stacks if stack.rank == culprit.rank)
    return dataclasses.replace(
        symptom,
        rank=culprit.rank,
        message=shorten(message, _MESSAGE_BYTES),
        reason=culprit.reason,
        step=step,
        place=culprit.sentence + str(step),
        is_mistake=culprit.reason not in LATE_RANK,
    )
