"""A job's NetworkPolicies, enforced by a real kube-router inside each node's own network namespace."""

import contextlib
import os
import shutil
import signal
import subprocess

import pytest

from tests.support.cluster import ROOT
from tests.support.commands import SPREAD
from tests.support.stranger import stranger
from tests.support.waiting import wait_for

_ONLY_POLICIES = ["--run-firewall", "--run-router=false", "--run-service-proxy=false", "--health-port=0"]


@contextlib.contextmanager
def _enforcing(cluster, binary, node, folder):
    rules = folder / f"{node}.rules"
    rules.write_text(cluster.ctl("node-exec", node, "iptables-save", "-t", "filter"))
    flags = [f"--kubeconfig={os.environ['KUBECONFIG']}", f"--hostname-override={node}", *_ONLY_POLICIES]
    command = [ROOT / "tests/cluster/ctl", "node-exec", node, binary, *flags, "--service-cluster-ip-range=10.96.0.0/16"]
    with (folder / f"{node}.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        yield
    finally:
        os.killpg(process.pid, signal.SIGTERM)
        process.wait()
        wait_for(lambda: not cluster.ctl("node-exec", node, "pgrep", "-f", binary, check=False), "kube-router's end")
        cluster.ctl("node-exec", node, "iptables-restore", rules)
        wait_for(lambda: not cluster.ctl("node-exec", node, "sh", "-c", "ipset destroy; ipset list -n"))


@pytest.fixture(scope="module", autouse=True)
def enforced(cluster, tmp_path_factory):
    if not ((binary := os.environ.get("KUBE_ROUTER_BINARY")) and shutil.which("ipset")):
        pytest.skip("needs ipset and kube-router: set KUBE_ROUTER_BINARY to its program")
    if (cluster.state / "run/provider").read_text().strip() != "namespaces":
        pytest.skip("only the namespaces cluster's nodes can run a program of the host")
    folder = tmp_path_factory.mktemp("kube-router")
    with contextlib.ExitStack() as stack:
        for node in cluster.nodes():
            stack.enter_context(_enforcing(cluster, binary, node, folder))
        yield


def test_a_job_resizes_while_a_stranger_reaches_only_its_declared_port(new_job, cluster):
    settings = {"container": {"ports": [{"containerPort": 6006}]}, "pod": SPREAD}
    job = new_job("guarded", minReplicas=2, **settings)
    job.order(0, "import socket; sys.boards = [socket.create_server(('', port)) for port in (6006, 6007)]", "start")
    job.apply().trains(2)
    master, coordinator = job.variables(2)[0], job.coordinator()["status"]["podIP"]
    worker = master["MASTER_ADDR"]
    ports = [(worker, master["MASTER_PORT"]), (worker, 6007), (coordinator, 29401), (worker, 6006)]
    with stranger(cluster) as call:
        assert [call(*each) for each in ports] == ["blocked", "blocked", "blocked", "open"]

        cluster.scale_operator(0)  # or it would make the policies again
        try:
            job.kubectl("delete", "networkpolicies", "-l", f"elasticjob.dev/job={job.name}")
            wait_for(lambda: all(call(*each) != "blocked" for each in ports), "the same ports to open")
        finally:
            cluster.scale_operator(2)
        wait_for(lambda: call(*ports[0]) == "blocked", "the policies to return")
    job.scale(3)
    job.trains(3)
    job.succeeds()
    assert job.status["restarts"] == 0
