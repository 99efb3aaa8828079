"""What earlier releases stored, and what their running jobs send, must still be understood."""

import json
from pathlib import Path

import pytest
import yaml

from elasticjob.protocol import wire
from elasticjob.protocol.messages import Beat, Hello, Intent, Member, Refusal, View
from elasticjob_api.job import Job
from elasticjob_api.status import Status
from elasticjob_operator.policy.decide import decide
from elasticjob_operator.policy.values import ClusterState
from elasticjob_operator.resources.common import Config
from elasticjob_operator.resources.worker import worker_pod
from tests.support.objects import NOW, make_pod

STORED = Path(__file__).parent / "stored"
JOBS = sorted(STORED.glob("*.yaml"))


@pytest.mark.parametrize("path", JOBS, ids=lambda path: path.stem)
def test_a_stored_job_loses_nothing(path):
    stored = yaml.safe_load(path.read_text())
    status = dict(stored["status"])
    ledger = json.loads(status.pop("ledgerLine")) if "ledgerLine" in status else status["ledger"]
    # These two said only which release had made the pods.
    status["ledger"] = {name: value for name, value in ledger.items() if name not in ("mayGang", "mayLearn")}
    job = Job.model_validate(stored)
    opened = job.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude={"status": {"ledger_line"}})
    assert (opened["spec"], opened["status"]) == (stored["spec"], status)


@pytest.mark.parametrize("path", JOBS, ids=lambda path: path.stem)
def test_a_stored_job_keeps_its_ledger(path):
    job = stored_job(path.stem)
    saved = job.status.to_json()
    assert "ledger" not in saved
    assert Status.model_validate(saved) == job.status


def stored_job(name):
    return Job.model_validate(yaml.safe_load((STORED / f"{name}.yaml").read_text()))


@pytest.mark.parametrize("path", JOBS, ids=lambda path: path.stem)
def test_a_stored_template_has_the_same_digest_today(path):
    """With another digest, an upgrade would replace every pod."""
    job = stored_job(path.stem)
    job.status.completion_time = None
    assert decide(job, ClusterState({}), NOW).status.ledger.template_digest == job.status.ledger.template_digest != ""


def test_a_job_that_trains_under_the_last_release_keeps_its_pods():
    job, pods = stored_job("0.2.0-69194ab"), [make_pod(0), make_pod(1), make_pod(0, "coordinator")]
    view = View("Managed", 2, [Member(pod.name, 1) for pod in pods[:2]], running=True)
    plan = decide(job, ClusterState({pod.name: pod for pod in pods}, view), job.status.last_failure.time)
    assert (plan.delete, plan.stop, plan.create_workers, plan.create_coordinator, plan.events) == ([], [], {}, None, [])
    assert (plan.status.phase, plan.status.restarts, plan.intent.retry_cold) == ("Running", 1, True)


def test_a_running_coordinator_still_knows_the_operator():
    digest = "2f7dd65523599122e2f85df75aff51b7e6944b1daf946842989ddb59879cd4bb"
    assert Config("key").operator_digest(stored_job("0.2.0")) == digest


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("path", sorted(STORED.glob("wire-*.jsonl")), ids=lambda path: path.stem)
def test_stored_messages_are_read_and_written_with_the_same_names(path):
    """A job keeps its runtime through an upgrade. So the operator still exchanges these lines with old coordinators."""
    for line in path.read_bytes().splitlines():
        message = wire.decode(line, Hello, Refusal, Beat, Intent, View)
        stored = json.loads(line)
        stored.get("View", {}).pop("revision", None)  # nothing reads it
        assert holds(json.loads(wire.encode(message)), stored), line


@pytest.mark.parametrize("path", JOBS, ids=lambda path: path.stem)
def test_a_running_job_is_not_attached_by_an_upgrade(path):
    """Its new pods would otherwise train differently from the others."""
    job = stored_job(path.stem)
    job.status = decide(job, ClusterState({}, None, None, {}), NOW).status
    names = [entry["name"] for entry in worker_pod(job, 9, [])["spec"]["containers"][0]["env"]]
    assert ("ELASTICJOB_ATTACH" in names) == (job.spec.resize.attach is not None)
