"""A job prints its Secrets in every way, and somebody with the view role looks for them."""

import json

import pytest

from tests.support.job import SCRIPT
from tests.support.waiting import wait_for

VALUES = {"key": "by-key-51c7e0", "FROM_ALL": "by-env-from-93ab", "file": "in-a-file-77d2", "DEBUG": "1"}
SHOW = "os.environ['BY_KEY'], os.environ['MY_FROM_ALL'], open('/keys/file').read()"


@pytest.fixture(scope="module")
def secret(cluster):
    for name, keys in {"of-key": ["key"], "of-all": ["FROM_ALL", "DEBUG"], "of-file": ["file"]}.items():
        data = {key: VALUES[key] for key in keys}
        cluster.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})
    yield
    cluster.kubectl("delete", "secret", "of-key", "of-all", "of-file")


def test_what_a_job_prints_of_its_secrets_is_nowhere(new_job, cluster, secret):
    container = {
        "command": ["sh", "-c", f"env; set -x; true $BY_KEY; torchrun {SCRIPT}; exit $?"],
        "env": [{"name": "BY_KEY", "valueFrom": {"secretKeyRef": {"name": "of-key", "key": "key"}}}],
        "envFrom": [{"secretRef": {"name": "of-all"}, "prefix": "MY_"}],
        "volumeMounts": [{"name": "keys", "mountPath": "/keys"}],
    }
    pod = {"volumes": [{"name": "keys", "secret": {"secretName": "of-file"}}], "securityContext": {"runAsUser": 1234}}
    settings = {"checkpointDir": "/job/saves", "minReplicas": 1, "failurePolicy": {"maxRestarts": 0}}
    job = new_job("leaky", container=container, pod=pod, **settings)
    job.order(1, f"print('shown', {SHOW}, 'ELASTICJOB_TOKEN' in os.environ, os.environ['MY_DEBUG'])")
    _, leaver = job.apply().trains(2)
    job.delete_pod(leaver)  # its shell must outlive the signal, or it would not leave in order
    job.scale(1)
    wait_for(lambda: leaver not in job.pods())
    job.trains(1)
    job.order(0, f"raise ValueError({SHOW})")
    job.reaches("Failed")
    wait_for(lambda: not job.coordinator())

    masked = ["<secret BY_KEY>", "<secret MY_FROM_ALL>", "<secret file>"]
    shown = f"shown {' '.join(masked)} False 1"
    objects = str(json.loads(job.kubectl("get", "ejob,pods,configmaps,events", "-ojson").stdout))
    copies = list(job.folder.glob(".elasticjob-logs/*/*/*.log"))
    kept, live = "".join(path.read_text() for path in copies), job.all_logs()
    assert all(label in json.dumps(job.status["lastFailure"]) for label in masked)
    assert shown in objects  # among the last lines of the pod that has left
    assert shown in kept
    assert "leaving: this pod was asked to stop" in kept
    assert "+ true <secret BY_KEY>" in live
    assert "ELASTICJOB_TOKEN=<secret ELASTICJOB_TOKEN>" in live
    assert [value for value in VALUES.values() if value in objects + kept + live] == ["1"]

    assert {(path.stat().st_uid, path.stat().st_mode & 0o777) for path in copies} == {(1234, 0o600)}
    job.kubectl("delete", "configmap", f"leaky-last-lines-{job.uid[:8]}")
    assert shown in cluster.kubectl("elasticjob", "logs", job.name, check=False).stdout


def test_an_entrypoint_that_the_operator_launches_is_masked_too(new_job, secret):
    script = "import os; print('it is', os.environ['FROM_ALL'])"
    container = {"command": None, "args": ["python", "-c", script], "envFrom": [{"secretRef": {"name": "of-all"}}]}
    job = new_job("entrypoint", replicas=1, launcher="Operator", container=container).apply()
    job.reaches("Succeeded")
    assert "it is <secret FROM_ALL>" in job.all_logs()
