"""What `watch` prints into a pipe: a line for each thing that has changed."""

from elasticjob.protocol.text import count, printable
from kubectl_elasticjob.views import formatting
from kubectl_elasticjob.views.overview import Overview

_TOLD_WHEN_OVER = ("pod/", "problem", "warning", "avoided")


def changes(before: Overview | None, after: Overview) -> list[str]:
    old, new = _facts(before) if before else {}, _facts(after)
    ended = {
        subject: "Gone" if subject.startswith("pod/") else "none"
        for subject in old
        if subject not in new and subject.startswith(_TOLD_WHEN_OVER) and old[subject] != "Gone"
    }
    lines = [f"{subject}: {fact}" for subject, fact in {**ended, **new}.items() if old.get(subject) != fact]
    return [" ".join(printable(line).split()) for line in lines]


def _facts(view: Overview) -> dict[str, str]:
    facts = {"replicas": str(view.replicas)}
    for entry in view.rounds:
        facts[f"round {entry.round}"] = f"{entry.cause}, world size {entry.world_size} in {count(entry.pods, 'pod')}"
        if entry.strategy:
            facts[f"strategy of round {entry.round}"] = entry.strategy
        if entry.pause_milliseconds is not None:
            facts[f"pause before round {entry.round}"] = formatting.pause(entry.pause_milliseconds)
        if entry.steps_redone is not None:
            facts[f"steps done again in round {entry.round}"] = str(entry.steps_redone)
    for pod in view.pods:
        parts = [pod.state, pod.ranks and formatting.ranks(pod.ranks), pod.node and f"on {pod.node}", pod.message]
        facts[f"pod/{pod.name}"] = "Gone" if pod.state == "Gone" else ", ".join(filter(None, parts))
    if view.last_checkpoint:
        facts["checkpoint"] = formatting.checkpoint(view.last_checkpoint)
    if view.last_failure:
        facts["fault"] = formatting.fault(view.last_failure)
    if view.progress:
        facts["progress"] = f"{formatting.progress(view.progress)}, {formatting.time_spent(view.progress)}"
    facts |= {f"warning {each.reason}": f"{each.message}. {each.advice}" for each in view.warnings}
    for each in view.avoided_nodes:
        facts[f"avoided node/{each.node}"] = f"{each.reason}, until {formatting.time(each.until)}"
    if view.problem:
        facts["problem"] = f"{view.problem.reason}, {view.problem.message}"
    facts[f"ejob/{view.name}"] = ", ".join(filter(None, dict.fromkeys([view.phase, view.state.message])))
    return facts
