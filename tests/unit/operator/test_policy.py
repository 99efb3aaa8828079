"""Decisions that the cluster tests and the simulation do not reach, or reach too slowly."""

import dataclasses
import json
import pickle
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elasticjob.protocol.messages import Closure, Failure, Fault, Finish, Note, RoundRecord, Save, Wait
from elasticjob_api.indexes import from_ranges, to_ranges
from elasticjob_api.pods import Termination
from elasticjob_operator.policy.decide import decide
from elasticjob_operator.policy.judge import judge
from elasticjob_operator.policy.observe import observe
from elasticjob_operator.policy.plan import make_plan
from elasticjob_operator.policy.refusals import invalid_template
from elasticjob_operator.policy.size import choose_size
from elasticjob_operator.policy.status import make_status
from elasticjob_operator.policy.timers import backoff_seconds
from elasticjob_operator.policy.values import ClusterState, Outage
from tests.support.objects import NOW, make_job, make_pod
from tests.support.passes import Passes


@given(st.sets(st.integers(0, 60)))
def test_ranges_hold_any_set(numbers):
    assert from_ranges(to_ranges(numbers)) == numbers


def test_a_second_look_changes_nothing():
    job = Passes([0, 1])
    before = job.job.status
    plan = job.again(after=86400)
    assert plan.status == before
    assert not (plan.events or plan.delete or plan.create_workers or plan.wake_at)


@given(st.sets(st.integers(0, 5), min_size=1), st.integers(1, 5))
def test_scale_down_takes_idle_pods_first_and_then_the_newest(training, replicas):
    job = Passes(sorted(training), replicas=6, minReplicas=1)
    job.job.spec.replicas = replicas
    by_use = sorted(training) + sorted(set(range(6)) - training)
    assert {pod.index for pod in job.again().delete} == set(by_use[replicas:])


def test_never_replaces_nothing_but_still_scales():
    job = Passes([0, 1, 2], replicas=3, minReplicas=1, rejoin={"policy": "Never"})
    del job.pods["demo-worker-1"]
    assert job.again().create_workers == {}
    job.job.spec.replicas = 4
    assert job.again().create_workers == {3: "worker"}


def test_backoff_doubles_up_to_a_minute():
    assert [backoff_seconds(failures) for failures in (0, 1, 2, 3, 6, 7, 10**9)] == [1, 1, 2, 4, 32, 60, 60]


def test_the_budget_refills_after_a_healthy_hour():
    job = Passes([0, 1])
    job.again(faults=[Fault(1, "demo-worker-0", Failure(0, 1, "boom"))])
    assert job.again(after=3599).status.restarts == 1
    assert job.again(after=1).status.restarts == 0


def test_hangs_longer_than_the_refill_still_spend_the_budget():
    job = Passes([0, 1], failurePolicy={"hangTimeoutSeconds": 7200})
    job.again(faults=[Fault(1, "demo-worker-0", Failure(0, 0, "stuck"), hang=True)])
    assert job.again(after=7300).status.restarts == 1


def test_pods_of_one_round_that_die_at_different_times_count_once():
    job = Passes([0, 1])
    for index in (0, 1):
        job.put(index, finished=True, termination=Termination("trainer", 137, "OOMKilled"))
        plan = job.again(after=30)
    assert (plan.status.restarts, plan.status.last_failure.reason) == (1, "OutOfMemory")
    assert (list(plan.create_workers), [pod.index for pod in plan.delete]) == ([2, 3], [0, 1])


def test_a_template_that_changed_while_we_were_away_replaces_every_pod():
    job = Passes([0, 1])
    job.job.spec.template.trainer.image = "new"
    plan = job.again()
    assert sorted(pod.name for pod in plan.delete) == sorted(job.pods)
    assert (plan.status.ledger.uncreated, plan.create_workers) == ({2, 3}, {})


@pytest.mark.parametrize(("answered", "replaced"), [("us", True), ("the last leader", True), ("nobody", False)])
def test_only_a_coordinator_that_once_answered_is_replaced_for_silence(answered, replaced):
    job, was_up = Passes([0, 1]), answered == "us"
    job.job.status.ledger.coordinator_answered = answered != "nobody"
    job.view, job.outage = None, Outage(job.now, was_up, "timed out")
    plan = job.again(after=100)
    assert (plan.create_coordinator == 1) == replaced
    assert [event.reason for event in plan.events] == ["CoordinatorReplaced" if replaced else "CoordinatorUnreachable"]
    assert plan.status.phase == "Running"


def test_a_closure_waits_for_the_closer_and_names_no_victim():
    job = Passes([0, 1], handler="C10d")
    job.put(0, finished=True, termination=Termination("trainer", 1))
    job.logs["demo-worker-0"] = "torch.distributed.elastic.rendezvous.api.RendezvousClosedError"
    plan = job.again(closure=Closure(1), running=False)
    assert (plan.intent.reopen, plan.delete, plan.create_workers) == (0, [], {})
    plan = job.again(after=15)
    closed = plan.status.rendezvous.last_closed
    assert (plan.intent.reopen, closed.by, closed.reason, plan.status.restarts) == (1, None, "Unknown", 0)


def test_of_pods_that_end_together_the_one_with_its_own_error_is_blamed():
    job = Passes([0, 1], handler="C10d")
    for index, error in enumerate(["RuntimeError: Connection closed by peer", "ValueError: the loss is NaN"]):
        job.put(index, finished=True, termination=Termination("trainer", 1, message=error))
    status = job.again().status
    assert (status.last_failure.pod, status.restarts) == ("demo-worker-1", 1)


def test_one_stock_pod_that_exits_0_is_no_success():
    job = Passes([0, 1], handler="C10d")
    job.put(1, finished=True, termination=Termination("trainer", 0))
    assert job.again(closure=Closure(1), after=600).status.completion_time is None
    job.put(0, finished=True, termination=Termination("trainer", 137))
    plan = job.again()
    assert (plan.status.completion_time, plan.status.ledger.uncreated) == (None, {2, 3})


def test_status_stays_small_at_any_size():
    job = Passes(range(1000), replicas=2000, minReplicas=1)
    for index in range(1000, 2000):
        job.put(index, started=False, trouble=Wait("Unschedulable", "no node fits; " * 500))
    assert len(json.dumps(job.again().status.to_json())) < 64 * 1024


def test_frequent_saves_reach_status_every_few_seconds_and_the_last_at_once():
    job, seen = Passes(training=[0, 1]), []
    for step in range(1, 13):
        job.again(after=1, last_save=Save("/saves/a", job.now.timestamp() + 1, step))
        seen.append(job.status.last_checkpoint.step)
    assert sorted(set(seen)) == [1, 6, 11]
    job.again(running=False)
    assert job.status.last_checkpoint.step == 12


def test_a_note_is_told_once():
    job, notes = Passes(training=[0, 1]), [Note("ColdStart", "why")]
    assert [[event.reason for event in job.again(notes=now).events] for now in (notes, [], notes)] == [
        *(["ColdStart"], [], [])
    ]


def test_policy_never_fails_a_job_whose_group_loses_a_pod():
    job = Passes([1, 2], groups=[{"name": "lead"}], rejoin={"policy": "Never"})
    del job.pods["demo-lead-0"]
    events = [event.message for event in job.again().events]
    assert events[0].startswith("demo-lead-0 was deleted")
    advice = "Set it to Always, so that lost pods are replaced"
    assert events[1] == f"Group lead has lost 1 pod, and rejoin.policy is Never. {advice}"


TWO_GPUS = {"resources": {"limits": {"nvidia.com/gpu": "2"}}}
PLAIN = {"command": ["python", "/data/torchrun-logs/train.py"]}


@pytest.mark.parametrize(
    ("settings", "phase", "warning"),
    [
        ({"nprocPerNode": 2, "container": TWO_GPUS}, "Pending", None),
        ({"nprocPerNode": "3", "container": TWO_GPUS}, "Failed", "TooFewGpus"),
        (
            {"container": {**TWO_GPUS, "command": ["torchrun", "--nproc_per_node", "8", "a.py"]}},
            "Failed",
            "TooFewGpus",
        ),
        ({"nprocPerNode": 3, "launcher": "Operator", "container": {**TWO_GPUS, **PLAIN}}, "Failed", "TooFewGpus"),
        ({"launcher": "Operator", "container": PLAIN}, "Pending", None),
        (
            {"launcher": "Operator", "container": {"command": ["sh", "-c", "cd /;/bin/torchrun a"]}},
            "Failed",
            "DoubleLaunch",
        ),
        ({"slurmEnv": True, "container": {"command": None, "args": ["a.py"]}}, "Failed", "NeedsCommand"),
    ],
)
def test_mistakes_are_named_before_the_first_pod(settings, phase, warning):
    plan = decide(make_job(**settings), ClusterState({}), NOW)
    reasons = [c.reason for c in plan.status.conditions if c.type == "Failed"] or [
        e.reason for e in plan.events if e.warning
    ]
    assert (plan.status.phase, reasons, bool(plan.create_workers)) == (
        phase,
        [warning] * bool(warning),
        phase != "Failed",
    )


def test_a_dismissed_pod_is_no_second_world_to_the_next_coordinator():
    job = Passes([0, 1], minReplicas=1)
    job.again(abandoned=["demo-worker-1"])
    job.put(1, deleted_by=NOW)
    job.again(abandoned=[], dismissed=["demo-worker-1"])
    del job.pods["demo-coordinator-0"]
    job.view = None
    assert [pod.inherited for pod in job.again().intent.pods.values()] == [True, False, False]


def test_unreachable_members_get_an_event():
    events = Passes([0, 1]).again(wait=Wait("MembersUnreachable", "delete those nodes")).events
    assert [(event.reason, event.warning) for event in events] == [("MembersUnreachable", True)]


def test_what_becomes_of_a_finished_pod_matters_only_if_its_round_fails():
    job = Passes([0, 1, 2], replicas=3, failurePolicy={"maxRestarts": 0}, rejoin={"policy": "Never"})
    del job.pods["demo-worker-1"]
    job.put(2, finished=True, termination=Termination("trainer", 137))
    plan = job.again(finished=["demo-worker-1", "demo-worker-2"])
    assert (plan.status.phase, plan.events, plan.create_workers) == ("Running", [], {})
    assert job.again(finished=[], running=False).status.phase == "Failed"


def test_coordinators_back_off_by_their_crashes_in_a_row():
    job, waits = Passes([0, 1]), []
    for number in range(10):  # each has worked
        del job.pods[f"demo-coordinator-{number}"]
        job.again()
        job.put(number + 1, role="coordinator")
        job.again()
    del job.pods["demo-coordinator-10"]
    job.view = None
    job.again()
    for number in (11, 12, 13):
        created = job.now
        job.put(number, role="coordinator", created=created, termination=Termination("coordinator", 137))
        while job.again().create_coordinator != number + 1:
            assert "torch" not in job.status.brief
            job.now += timedelta(seconds=1)
        waits.append((job.now - created).seconds)
    assert waits == [0, 5, 10]


def test_new_pods_wait_for_those_of_a_deleted_job_of_the_same_name():
    old = make_pod(7, owner="the earlier job", deleted_by=NOW + timedelta(seconds=30))
    plan = decide(make_job(), ClusterState({old.name: old}), NOW)
    assert (plan.create_workers, plan.wake_at) == ({}, old.deleted_by)
    assert {pod.reason for pod in plan.status.rendezvous.waiting} == {"EarlierPods"}
    assert len(decide(make_job(), ClusterState({old.name: old}), old.deleted_by).create_workers) == 2


@pytest.mark.parametrize(("edit", "runs"), [("attempt", True), ("image", True), ("replicas", False)])
def test_a_failed_job_runs_again_with_a_new_attempt_or_template(edit, runs):
    job = Passes([0, 1], failurePolicy={"maxRestarts": 0})
    assert "kubectl elasticjob retry demo" in job.again(faults=[Fault(1, "a", Failure(0, 1, "typo"))]).status.brief
    setattr(job.job.spec.template.trainer if edit == "image" else job.job.spec, edit, "new" if edit == "image" else 3)
    job.job.metadata.generation += 1
    job.pods, job.view = {}, None
    plan = job.again()
    assert (len(plan.create_workers), plan.status.phase) == ((2, "Pending") if runs else (0, "Failed"))
    assert (plan.status.last_failure is None, bool(plan.intent.closed_note)) == (runs, not runs)


def test_a_job_that_has_succeeded_shows_nothing_closed():
    status = Passes([0, 1]).again(finish=Finish("demo-worker-0")).status
    assert [condition.type for condition in status.conditions if condition.status == "True"] == ["Succeeded"]
    assert "Closed" not in json.dumps(status.to_json())


@pytest.mark.parametrize(
    ("complaint", "told"),
    [
        ("number into Go struct field EnvVar.spec.initContainers.env.value of type string", "[a].env[LR].value is a n"),
        ("bool into Go struct field PodSpec.spec.nodeSelector of type string", "spec.nodeSelector.spot is a bool. Put"),
        ("string into Go struct field PodSpec.spec.hostNetwork of type bool", "hostNetwork is a string. It must be"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(complaint, told):
    init = {"name": "a", "env": [{"name": "FINE", "value": "1"}, {"name": "LR", "value": 1e-4}]}
    spec = {"initContainers": [init], "nodeSelector": {"gpu": "a", "spot": True}, "hostNetwork": "yes"}
    message = f'Pod in version "v1" cannot be handled as a Pod: json: cannot unmarshal {complaint}'
    assert told in invalid_template(message, {"spec": spec}).message
    assert invalid_template('pods "a" is forbidden: exceeded quota', {"spec": spec}) is None


@pytest.mark.parametrize(
    ("spec", "view"),
    [
        ({"replicas": 4}, {"faults": [Fault(1, "demo-worker-1", Failure(0, 1, "boom"))], "notes": [Note("A", "b")]}),
        ({"replicas": 1}, {"closure": Closure(1), "last_save": Save("/saves/a", NOW.timestamp())}),
        ({"suspend": True}, {"history": [RoundRecord(1, NOW.timestamp(), "Started", "", 3, 3, 0.5, "Restart")]}),
        ({"attempt": 1}, {}),
        ({"active_deadline_seconds": 1}, {"abandoned": ["demo-worker-1"]}),
        ({}, {"finish": Finish("demo-worker-1")}),
    ],
)
def test_no_phase_changes_what_it_is_given(spec, view):
    job = Passes([0, 1, 2], groups=[{"name": "lead"}], minReplicas=1)
    job.job.spec, job.job.metadata.generation = job.job.spec.model_copy(update=spec), 2
    job.put(2, finished=True, termination=Termination("trainer", 1))
    cluster = ClusterState(job.pods, dataclasses.replace(job.view, **view))

    def run(phase, *given):
        before = pickle.dumps(given)
        result = phase(*given)
        assert pickle.dumps(given) == before, phase.__name__
        return result

    observed = run(observe, job.job, cluster, NOW + timedelta(seconds=9))
    verdict = run(judge, observed)
    size = run(choose_size, observed, verdict)
    status, events = run(make_status, observed, verdict, size)
    assert run(make_plan, observed, size.view, status, events).status != job.job.status


def test_an_error_of_our_own_is_known_by_its_reason_whatever_its_text():
    failure = Failure(0, 1, "reworded in a later release", reason="CheckpointRefused")
    status = Passes([0, 1]).again(faults=[Fault(1, "demo-worker-0", failure)]).status
    assert (status.last_failure.reason, bool(status.last_failure.advice)) == ("CheckpointRefused", True)
