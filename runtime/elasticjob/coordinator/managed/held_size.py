"""Keeps a job at the sizes at which its training stays the same. The training processes say which those are."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from elasticjob.protocol.messages import AgentState, Intent
from elasticjob.protocol.settings import MAX_PODS
from elasticjob.protocol.summaries import Hold
from elasticjob.protocol.text import count


def newer(known: Hold | None, reported: Hold | None) -> Hold | None:
    if known is None or reported is None:
        return reported or known
    return max(known, reported, key=lambda hold: (hold.is_final, hold.age))


def within(hold: Hold, intent: Intent, states: Mapping[str, AgentState]) -> Intent:
    """The intent, with only the numbers of pods that the hold allows. Its minimum gives way to a lower limit."""
    groups = {intent.pods[pod].group: state.procs for pod, state in states.items() if pod in intent.pods}
    fixed, procs = sum(groups.get(group, 1) * size for group, size in intent.groups.items()), groups.get("", 1)
    candidates = intent.allowed_sizes or range(1, max(intent.replicas, hold.least) + 1)
    sizes = [pods for pods in candidates if hold.allows(fixed + pods * procs)] or [MAX_PODS + 1]
    largest = max((size for size in sizes if size <= intent.replicas), default=intent.minimum)
    return dataclasses.replace(intent, allowed_sizes=sizes, minimum=min(intent.minimum, largest))


def describe(hold: Hold, held: Intent, present: int) -> str:
    """`present` is the number of workers that could train."""
    size = held.fit(present)
    if size >= held.minimum:
        return f"The job trains with {size} of its {count(present, 'pod')}. {hold.why}"
    needed = min(each for each in held.allowed_sizes if each >= held.minimum)
    if needed > MAX_PODS:
        return f"The job needs a world size of {hold.least}, which its pods cannot form. {hold.why}"
    scale = f", so set replicas to {needed} again" * (needed > held.replicas)
    return f"The job needs {count(needed, 'pod')}, and has {present}{scale}. {hold.why}"
