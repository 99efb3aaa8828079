"""Which pods are the minimum and which are surplus, with and without Kueue."""

import dataclasses
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elasticjob.protocol.messages import View, Wait
from elasticjob_api.spec import Surplus
from elasticjob_api.status import Status
from elasticjob_operator.policy import refusals
from elasticjob_operator.policy.decide import decide
from elasticjob_operator.policy.status.waiting import gang_wait
from elasticjob_operator.policy.values import ClusterState
from tests.support.objects import NOW, make_job, make_pod

LOW = {"priorityClassName": "low"}
QUEUED = {"template": {"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "team"}}}}


class Passes:
    """Creates what each plan asks for. Under a queue, a new pod waits until it is admitted."""

    def __init__(self, **spec):
        self.job, self.now, self.view = make_job(**spec), NOW, View("Managed")
        self.pods, self.events = {"coordinator": make_pod(0, "coordinator")}, []
        self.again()

    @property
    def ledger(self):
        return self.job.status.ledger

    def again(self, after=0, **spec):
        self.now += timedelta(seconds=after)
        self.job.spec = self.job.spec.model_copy(update=spec)
        for _ in range(2):  # the second pass sees the new pods
            plan = decide(self.job, ClusterState({pod.name: pod for pod in self.pods.values()}, self.view), self.now)
            self.job.status = Status.model_validate(plan.status.to_json())
            self.events += [event.message for event in plan.events]
            self.change(*(pod.index for pod in plan.delete), deleted_by=self.now + timedelta(seconds=30))
            for index, role in plan.create_workers.items():
                group = self.job.queue_group(self.ledger.queue_group) if index in plan.queue_group else ""
                waits = bool(self.job.queue)
                facts = {"queue_group": group, "is_held": waits, "awaits_quota": waits, "started": not waits}
                self.pods[index] = make_pod(index, role, created=self.now, node="" if waits else "node", **facts)
        return plan

    def change(self, *indexes, **facts):
        self.pods |= {index: dataclasses.replace(self.pods[index], **facts) for index in indexes}

    def admit(self, *indexes):
        self.change(*indexes, awaits_quota=False, started=True, node="node")
        self.again()

    def end(self, *indexes):
        self.change(*indexes, deleted_by=self.now, finished=True, failure="")
        return self.again()

    def groups(self):
        """The number of each wanted pod's group, for the pods that exist."""
        return {i: self.pods[i].queue_group.rpartition("-")[2] for i in self.ledger.workers & self.pods.keys()}


sizes = st.tuples(st.integers(1, 5), st.integers(1, 5)).map(sorted)


@given(st.lists(st.tuples(sizes, st.sets(st.integers(0, 12))), max_size=4))
def test_the_minimum_is_always_safe_and_no_pod_changes_sides_or_goes_needlessly(changes):
    job = Passes(replicas=4, minReplicas=2, surplus=LOW)
    for (minimum, replicas), lost in changes:
        safe, surplus = job.ledger.safe - lost, job.ledger.surplus - lost
        job.change(*lost & job.pods.keys(), deleted_by=NOW)
        plan = job.again(replicas=replicas, min_replicas=minimum)
        assert (len(job.ledger.safe), len(job.ledger.workers)) == (minimum, replicas)
        assert job.ledger.safe & (safe | surplus) == set(sorted(safe)[:minimum])
        assert job.ledger.surplus & (safe | surplus) == set(sorted(surplus)[: replicas - minimum])
        assert sum(pod.surplus for pod in plan.intent.pods.values()) == replicas - minimum


def test_the_minimum_is_the_smallest_round_with_the_groups():
    job = Passes(replicas=5, minReplicas=3, resize={"allowedSizes": [2, 4]}, groups=[{"name": "lead"}], surplus=LOW)
    assert job.ledger.surplus == {5}


def test_an_edit_of_surplus_replaces_only_the_pods_above_the_minimum():
    job = Passes(replicas=3, minReplicas=1)
    for surplus, extra in [(Surplus(), {3, 4}), (Surplus(priority_class_name="low"), {5, 6}), (None, set())]:
        job.again(surplus=surplus)
        assert job.ledger.surplus == extra
    assert job.ledger.workers == {0, 7, 8}
    assert job.events[-1] == "minReplicas or surplus has changed: replacing demo-worker-5, demo-worker-6"


def test_with_rejoin_never_a_lost_safe_pod_costs_no_surplus_pod():
    job = Passes(replicas=3, minReplicas=1, surplus=LOW, rejoin={"policy": "Never"})
    job.end(0)
    assert job.ledger.workers == {1, 2}
    job.again(replicas=4)
    assert job.ledger.safe == {3}


@pytest.mark.parametrize(("index", "is_degraded"), [(0, True), (1, False)])
def test_a_surplus_pod_without_room_is_no_problem(index, is_degraded):
    job = Passes(minReplicas=1, surplus=LOW)
    job.change(index, started=False, trouble=Wait("Unschedulable", "no room"))
    assert job.again().status.holds("Degraded") == is_degraded


def test_a_wrong_surplus_is_named_and_does_not_fail_the_job():
    pod = {"kind": "Pod", "metadata": {"name": "a", "labels": {"elasticjob.dev/surplus": "true"}}}
    wait = refusals.explain('Pod "a" is invalid: spec.tolerations[0].effect: Unsupported value', pod)
    assert wait.reason == "InvalidSurplus"
    assert "Correct spec.surplus" in wait.message


def admitted(**spec):
    job = Passes(**{"replicas": 3, "minReplicas": 2, **QUEUED, **spec})
    while waiting := [index for index in job.groups() if job.pods[index].awaits_quota]:
        job.admit(*waiting)
    return job


def test_the_minimum_queues_as_one_group_which_an_edit_replaces():
    job = Passes(replicas=4, minReplicas=2, groups=[{"name": "lead"}], **QUEUED)
    assert (job.groups(), job.ledger.queue_places) == ({0: "1", 1: "1", 2: "1"}, {"lead": 1, "worker": 2})
    plan = job.again(min_replicas=3)
    assert (list(job.groups().values()), job.ledger.queue_places) == (["2"] * 4, {"lead": 1, "worker": 3})
    assert plan.queue_phases == dict.fromkeys(["demo-lead-0", "demo-worker-1", "demo-worker-2"], "Failed")
    job.admit(*job.groups())
    assert sorted(job.groups().values()) == ["", "2", "2", "2", "2"]


def test_a_replacement_waits_for_its_place_even_if_the_node_is_dead():
    job = admitted()
    job.change(0, deleted_by=NOW + timedelta(seconds=30))
    assert not job.again(after=60).queue_phases  # it may still be training
    assert job.groups() == {1: "1", 2: ""}
    job.view = View("Managed", dismissed=["demo-worker-0"])
    assert job.again().queue_phases == {"demo-worker-0": "Failed"}
    assert not job.end(0).queue_phases
    assert job.groups() == {1: "1", 2: "", 3: "1"}


def test_an_evicted_minimum_queues_again_and_then_gives_up_a_surplus_that_cannot_train():
    for replicas, kept in [(3, set()), (4, {2, 3})]:
        job = admitted(replicas=replicas)
        job.change(0, deleted_by=NOW)
        job.again()
        job.end(0, 1)
        assert [job.groups()[index] for index in job.ledger.safe] == ["2", "2"]
        assert 2 in job.groups()
        job.again(after=10)
        assert job.groups().keys() - job.ledger.safe == kept


def test_a_job_that_shrinks_below_its_group_gives_the_quota_back():
    job = admitted(minReplicas=None)
    assert not job.again(replicas=2).queue_phases
    assert job.end(2).queue_phases == {"demo-worker-2": "Succeeded"}
    job.change(2, failure=None, ready=False)  # as a pod that has exited with code 0, or whose node has died
    assert job.again().queue_phases == {"demo-worker-2": "Succeeded"}
    job.change(2, ready=True)
    assert not job.again().queue_phases
    job.again(replicas=3)
    assert job.groups() == {0: "1", 1: "1", 3: ""}


def test_a_queued_job_from_an_older_release_keeps_its_pods():
    job = Passes(replicas=3, minReplicas=2)
    job.job.metadata.labels = {"kueue.x-k8s.io/queue-name": "team"}
    plan = job.again(after=60)
    assert (job.ledger.workers, job.ledger.surplus) == ({0, 1, 2}, {2})
    assert not any(pod.surplus for pod in plan.intent.pods.values())  # so they keep their ranks


def test_a_pod_groups_status_says_why_its_gang_waits():
    condition = {"type": "Unschedulable", "status": "True", "message": "2/3 tasks in gang unschedulable"}
    assert gang_wait("g", {"phase": "Inqueue", "conditions": [condition]}).message.endswith(
        "PodGroup g is Inqueue: 2/3 tasks in gang unschedulable"
    )
    assert gang_wait("g", {}) is None
