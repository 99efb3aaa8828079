"""A real Kueue beside the test cluster's API server. docs/developing.md says how to build it."""

import base64
import contextlib
import json
import subprocess

import requests
import yaml

from tests.support.cluster import run
from tests.support.waiting import wait_for

API = "kueue.x-k8s.io/v1beta2"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
RECOVERY_SECONDS = 15
_WEBHOOK_PORT, _HEALTH_PORT = 9443, 9444
_WEBHOOK_KINDS = "mutatingwebhookconfiguration,validatingwebhookconfiguration"


def _definitions(source):
    """Only the stored version of each, so that no conversion webhook is needed."""
    for path in sorted(source.glob("config/components/crd/bases/*.yaml")):
        crd = yaml.load(path.read_text(), yaml.CSafeLoader)
        crd["spec"]["versions"] = [version for version in crd["spec"]["versions"] if version["storage"]]
        yield crd


def _webhooks(source, certificate):
    """Those for Kueue's own kinds, and for pods that name a queue."""
    for body in yaml.safe_load_all((source / "config/components/webhook/manifests.yaml").read_text()):
        hooks = [hook for hook in body["webhooks"] if hook["rules"][0]["apiGroups"] in ([""], ["kueue.x-k8s.io"])]
        for hook in hooks:
            url = f"https://127.0.0.1:{_WEBHOOK_PORT}{hook['clientConfig']['service']['path']}"
            hook["clientConfig"] = {"url": url, "caBundle": base64.b64encode(certificate.read_bytes()).decode()}
            if hook["rules"][0]["resources"] == ["pods"]:
                hook["objectSelector"] = {"matchExpressions": [{"key": QUEUE_LABEL, "operator": "Exists"}]}
        yield {**body, "metadata": {"name": "test-kueue"}, "webhooks": hooks}


def _configure(folder):
    """Returns the certificate. Kueue reads it from a fixed path in /etc, so the folder becomes that process's /etc."""
    certs = folder / "kueue/metrics/certs"
    certs.mkdir(parents=True)
    names = ["-subj", "/CN=kueue", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", certs / "tls.key", "-out", certs / "tls.crt"]
    run("openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", *names, *files)
    settings = {
        "apiVersion": f"config.{API}",
        "kind": "Configuration",
        "health": {"healthProbeBindAddress": f"127.0.0.1:{_HEALTH_PORT}"},
        "metrics": {"bindAddress": "0"},
        "webhook": {"host": "127.0.0.1", "port": _WEBHOOK_PORT, "certDir": str(certs)},
        "leaderElection": {"leaderElect": False},
        "internalCertManagement": {"enable": False},
        "integrations": {"frameworks": ["pod"]},
        "waitForPodsReady": {"timeout": "5m", "recoveryTimeout": f"{RECOVERY_SECONDS}s"},
        "featureGates": {"VisibilityOnDemand": False},
    }
    (folder / "config.json").write_text(json.dumps(settings))
    return certs / "tls.crt"


def _is_ready(process, log):
    assert process.poll() is None, log.read_text()[-3000:]
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"http://127.0.0.1:{_HEALTH_PORT}/readyz", timeout=5).ok


def _remove(cluster, definitions):
    """With Kueue gone, nothing else would remove its finalizers."""
    cluster.kubectl("delete", _WEBHOOK_KINDS, "test-kueue", "--ignore-not-found")
    names = [crd["metadata"]["name"] for crd in definitions]
    held = cluster.kubectl("get", ",".join(names), "-oname", check=False).stdout.split()
    for name in held + cluster.kubectl("get", "pods", "-l", QUEUE_LABEL, "-oname").stdout.split():
        cluster.kubectl("patch", name, "--type=merge", "-p", '{"metadata": {"finalizers": null}}', check=False)
    cluster.kubectl("delete", "crd", *names, "--ignore-not-found")


@contextlib.contextmanager
def running_kueue(cluster, binary, source, folder):
    definitions, certificate, log = list(_definitions(source)), _configure(folder), folder / "kueue.log"
    start = ["unshare", "--mount", "sh", "-c", 'mount --bind "$1" /etc && exec "$0" --config "$1/config.json"']
    with contextlib.ExitStack() as stack:
        stack.callback(_remove, cluster, definitions)
        cluster.apply(*definitions, flags=["--server-side"])
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        output = stack.enter_context(log.open("w"))
        process = stack.enter_context(subprocess.Popen([*start, binary, folder], stdout=output, stderr=output))
        stack.callback(process.kill)
        wait_for(lambda: _is_ready(process, log), "Kueue")
        cluster.apply(*_webhooks(source, certificate))
        cluster.apply({"apiVersion": API, "kind": "ResourceFlavor", "metadata": {"name": "any"}})
        yield


def add_queue(cluster, name, cpu, **spec):
    """A ClusterQueue, and a LocalQueue of the same name."""
    flavor = {"name": "any", "resources": [{"name": "cpu", "nominalQuota": cpu}]}
    spec |= {"namespaceSelector": {}, "resourceGroups": [{"coveredResources": ["cpu"], "flavors": [flavor]}]}
    common = {"apiVersion": API, "metadata": {"name": name}}
    cluster.apply(
        {**common, "kind": "ClusterQueue", "spec": spec},
        {**common, "kind": "LocalQueue", "spec": {"clusterQueue": name}},
    )
    cluster.kubectl("wait", "--for=condition=Active", f"localqueue/{name}")


def reserved_cpu(cluster, name):
    return cluster.get(f"/apis/{API}/clusterqueues/{name}")["status"]["flavorsReservation"][0]["resources"][0]["total"]
