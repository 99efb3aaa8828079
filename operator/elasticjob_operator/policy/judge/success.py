"""A job has succeeded when every member of one round has finished. One pod's exit code proves nothing."""

from dataclasses import dataclass

from elasticjob.protocol.messages import View
from elasticjob.protocol.reasons import Reason
from elasticjob.protocol.text import count, name_some
from elasticjob_api.status import LastClosed
from elasticjob_operator.policy.events import Event, normal
from elasticjob_operator.policy.handlers import Members, handler_of
from elasticjob_operator.policy.judge import closures
from elasticjob_operator.policy.values import End, Observation

_SIDECARS_STOPPED = normal(
    "SidecarsStopped",
    "The pods' other containers are stopped once the training container has exited. If one then exits with an "
    "error, kubectl shows Error for a pod that has succeeded. To avoid that, move it to initContainers, with "
    "restartPolicy: Always",
)


@dataclass(frozen=True)
class Success:
    end: End
    workers: frozenset[int]  # the round's members, whose pods are kept
    closures: list[LastClosed]
    events: list[Event]


def _members(observed: Observation, view: View) -> Members:
    pods = {pod.name: pod for pod in observed.pods.workers.values()}
    return [pods.get(member.pod) for member in view.members]


def is_finishing(observed: Observation, view: View) -> bool:
    return handler_of(observed.status).is_finishing(_members(observed, view))


def check(observed: Observation, view: View) -> Success | None:
    members = _members(observed, view)
    if not handler_of(observed.status).has_finished(view, members):
        return None
    workers, closed = frozenset(pod.index for pod in members if pod), []
    if late := [pod.name for pod in observed.pods.wanted if pod.index not in workers and pod.started]:
        first = view.finish.first if view.finish else view.members[0].pod
        message = f"{name_some(late)} came too late: the rendezvous closed when {first} finished the job's work"
        closed.append(closures.record(observed, first, Reason.FINISHED, message, "JobFinished"))
    events = [_SIDECARS_STOPPED] * any(pod and pod.sidecar_runs for pod in members)
    end = End(None, f"Every member of round {view.round} finished ({count(len(members), 'pod')})")
    return Success(end, workers, closed, events)
