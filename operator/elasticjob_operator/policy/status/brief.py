"""The few sentences that come first in `kubectl describe`. They follow from the rest of status."""

from datetime import timedelta

from elasticjob.protocol.reasons import Reason, is_about_result
from elasticjob.protocol.text import count, name_some
from elasticjob_api.job import Job
from elasticjob_api.status import Status
from elasticjob_api.training_status import ProgressStatus
from elasticjob_operator.policy.events import describe_failure, one_message, sentences

_WARNINGS_SHOWN = 2


def brief(job: Job, status: Status) -> str:
    conditions = {condition.type: condition for condition in status.conditions}
    holding = {kind: condition.message for kind, condition in conditions.items() if condition.status == "True"}
    command = f"{job.name} -n {job.metadata.namespace}"
    if "Succeeded" in holding:
        lines = [f"Succeeded. {holding['Succeeded']}"]
    elif "Failed" in holding:
        lines = [f"Failed. {holding['Failed']}", f"To run it again: kubectl elasticjob retry {command}"]
    elif "Suspended" in holding:
        lines = [f"Suspended. To continue: kubectl elasticjob resume {command}"]
    else:
        state = conditions["Running"].message if "Running" in conditions else "The job is starting"
        lines = [f"{conditions['Running'].reason}. {state}" if "Running" in holding else f"Not training: {state}"]
        problem = holding.get("Degraded", "")
        if status.problem == Reason.STALLED:
            lines = [problem]
        elif status.problem == Reason.SIZE_HELD and "Running" not in holding:
            lines = [f"Not training: {problem}"]
        elif problem not in state and not is_about_result(status.problem or ""):
            lines.append(f"Problem: {problem}")
        if waiting := [f"{pod.pod} ({pod.reason})" for pod in status.rendezvous.waiting]:
            lines.append(f"Waiting: {name_some(waiting)}")
    failed = conditions["Failed"].reason if "Failed" in holding else ""
    warnings = [each for each in status.warnings or [] if each.reason != failed]
    lines += [f"Warning: {sentences(each.message, each.advice)}" for each in warnings[:_WARNINGS_SHOWN]]
    if more := [each.reason for each in warnings[_WARNINGS_SHOWN:]]:
        lines.append(f"More warnings: {', '.join(more)}")
    if status.earlier_work:
        lines.append(status.earlier_work)
    if status.progress:
        lines.append(_progress(status.progress))
    if status.avoided_nodes and not status.completion_time:
        lines.append(f"Keeps off: {', '.join(f'{each.node} ({each.reason})' for each in status.avoided_nodes)}")
    if status.restarts and status.last_failure and "Failed" not in holding:
        spent = f"{status.restarts} of {count(job.spec.failure_policy.max_restarts, 'restart')} used"
        lines.append(f"{spent}. {describe_failure(status.last_failure)}")
    if len(status.history) > 1:
        last = status.history[-1]
        pause = "" if last.pause_milliseconds is None else f"a pause of {last.pause_milliseconds / 1000:.2f} s"
        redone = "" if last.steps_redone is None else f"{count(last.steps_redone, 'step')} done again"
        facts = [f"{last.cause} in round {last.round}", last.strategy, pause, redone]
        lines.append(f"Last change: {', '.join(filter(None, facts))}")
    is_stalled = status.problem == Reason.STALLED  # then the first line has stacks, and its condition's bound
    return "\n".join(line if is_stalled and line is lines[0] else one_message(line) for line in lines)


def _progress(progress: ProgressStatus) -> str:
    facts = [
        f"step {progress.step}" + (f" of {progress.last_step}" if progress.last_step else ""),
        progress.steps_per_second and f"{progress.steps_per_second} steps/s",
        progress.loss and f"loss {progress.loss}",
        f"{timedelta(seconds=progress.seconds_left)} left" if progress.seconds_left else "",
        f"{progress.useful_percent}% of the time useful",
    ]
    return f"Progress: {', '.join(filter(None, facts))}"
