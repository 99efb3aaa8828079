import pytest

from elasticjob_operator.resources.common import Config, labels
from elasticjob_operator.resources.coordinator import coordinator_pod
from elasticjob_operator.resources.network_policies import network_policies
from elasticjob_operator.resources.worker import worker_pod
from tests.support.objects import UID, make_job
from tests.support.passes import Passes

CONFIG = Config("key", "system")
GPUS = {"resources": {"limits": {"nvidia.com/gpu": 8}}}


def variables(pod):
    return {entry["name"]: entry.get("value") for entry in pod["spec"]["containers"][0]["env"]}


@pytest.mark.parametrize(
    ("settings", "default", "forced"),
    [({}, "1", None), ({"container": GPUS}, "8", None), ({"container": GPUS, "nprocPerNode": "cpu"}, "cpu", "cpu")],
)
def test_processes_in_a_pod(settings, default, forced):
    found = variables(worker_pod(make_job(**settings), 0, []))
    assert (found["PET_NPROC_PER_NODE"], found.get("ELASTICJOB_NPROC")) == (default, forced)


def test_the_users_own_settings_are_kept():
    container = {
        "env": [{"name": "PET_MAX_RESTARTS", "value": "0"}],
        "volumeMounts": [{"name": "mine", "mountPath": "/dev/shm/"}],
        "fromTheFuture": {"a": 1},
    }
    metadata = {"labels": {"sidecar.istio.io/inject": "true", "elasticjob.dev/job": "other"}}
    job = make_job(container=container, pod={"restartPolicy": "Always"}, template={"metadata": metadata})
    pod = worker_pod(job, 3, ["dead-node"])
    trainer = pod["spec"]["containers"][0]
    assert [entry for entry in trainer["env"] if entry["name"] == "PET_MAX_RESTARTS"] == trainer["env"][-1:]
    assert [mount["name"] for mount in trainer["volumeMounts"]] == ["mine", "elasticjob-runtime"]
    assert trainer["fromTheFuture"] == {"a": 1}
    assert pod["metadata"]["labels"] == {**labels(job, "worker"), "sidecar.istio.io/inject": "true"}
    assert pod["spec"]["restartPolicy"] == "Never"
    assert worker_pod(job, 3, ["dead-node"]) == pod  # building leaves the template as it was


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [
        ({}, 90),
        ({"resize": {"drainSeconds": 600}}, 630),
        ({"pod": {"terminationGracePeriodSeconds": 5}}, 5),
        ({"rendezvous": {"backend": "C10d"}}, 30),  # which does not drain
    ],
)
def test_the_grace_period_covers_the_drain(settings, seconds):
    pod = worker_pod(make_job(**settings), 0, [])
    assert pod["spec"]["terminationGracePeriodSeconds"] == int(variables(pod)["ELASTICJOB_GRACE_SECONDS"]) == seconds


@pytest.mark.parametrize(
    ("volume", "paths"),
    [
        ({"secret": {"secretName": "a"}}, '["/keys"]'),
        ({"csi": {"driver": "secrets-store.csi.k8s.io"}}, '["/keys"]'),
        ({"projected": {"sources": [{"configMap": {}}, {"secret": {"name": "a"}}]}}, '["/keys"]'),
        ({"projected": {"sources": [{"configMap": {}}, {"secret": {"items": [{"path": "b"}]}}]}}, '["/keys/b"]'),
        ({"projected": {"sources": [{"configMap": {}}]}}, None),
        ({"configMap": {"name": "a"}}, None),
    ],
)
def test_a_worker_is_told_which_files_are_secret(volume, paths):
    job = make_job(
        container={"volumeMounts": [{"name": "v", "mountPath": "/keys"}]}, pod={"volumes": [{"name": "v", **volume}]}
    )
    assert variables(worker_pod(job, 0, [])).get("ELASTICJOB_MASK") == paths


def test_masking_can_be_turned_off():
    container = {"envFrom": [{"secretRef": {"name": "a"}}], "env": [{"name": "ELASTICJOB_MASK", "value": ""}]}
    pod = worker_pod(make_job(container=container), 0, [])
    assert (variables(pod)["ELASTICJOB_MASK"], pod["spec"]["containers"][0]["envFrom"]) == ("", container["envFrom"])


def test_the_coordinator_takes_no_gpu_and_no_queue():
    pod = {"tolerations": [{"operator": "Exists"}], "nodeSelector": {"gpu": "h100", "kubernetes.io/arch": "arm64"}}
    job = make_job(container=GPUS, pod=pod, template={"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "a"}}})
    built = coordinator_pod(job, 0, [], CONFIG)
    assert "nvidia.com/gpu" not in str(built)
    assert "kueue" not in str(built)
    assert variables(built)["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert built["spec"]["tolerations"] == pod["tolerations"]
    assert built["spec"]["nodeSelector"] == {"kubernetes.io/arch": "arm64"}


REQUIRED, PREFERRED = (f"{kind}DuringSchedulingIgnoredDuringExecution" for kind in ("required", "preferred"))
ARM = {"key": "kubernetes.io/arch", "operator": "In", "values": ["arm64"]}
RESERVED = {"key": "capacity", "operator": "In", "values": ["reserved"]}
SAFE_TO_EVICT, DO_NOT_DISRUPT = "cluster-autoscaler.kubernetes.io/safe-to-evict", "karpenter.sh/do-not-disrupt"


def requiring(*terms):
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": term} for term in terms]}}}


def coordinator_affinity(nodes=(), **settings):
    return coordinator_pod(make_job(**settings), 0, [], CONFIG, nodes)["spec"]["affinity"]["nodeAffinity"]


def test_the_coordinator_needs_the_workers_architecture_and_prefers_their_nodes():
    pod = {"affinity": requiring([RESERVED, ARM])}
    affinity = coordinator_affinity(["node7"], pod=pod)
    assert affinity[REQUIRED] == requiring([ARM])["nodeAffinity"][REQUIRED]
    assert [each["preference"] for each in affinity[PREFERRED]] == [
        {"matchExpressions": [RESERVED, ARM]},
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node7"]}]},
    ]
    assert REQUIRED not in coordinator_affinity(pod={"affinity": requiring([ARM], [RESERVED])})
    elsewhere = {"coordinator": {"nodeSelector": {"pool": "system"}}}
    assert coordinator_affinity(["node7"], pod=pod, rendezvous=elsewhere) == requiring([ARM])["nodeAffinity"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("true", None)),
        ({"template": {"metadata": {"annotations": {DO_NOT_DISRUPT: "true"}}}}, ("true", "true")),
        ({"template": {"metadata": {"annotations": {SAFE_TO_EVICT: "false"}}}}, ("false", None)),
        ({"rendezvous": {"backend": "C10d"}}, ("false", "true")),
        ({"container": {"command": None}}, ("false", "true")),
        ({"rendezvous": {"backend": "Etcd", "endpoint": "etcd"}}, ("true", None)),
    ],
)
def test_an_autoscaler_may_evict_the_coordinator_unless_it_holds_the_store(settings, expected):
    annotations = coordinator_pod(make_job(**settings), 0, [], CONFIG)["metadata"]["annotations"]
    assert (annotations[SAFE_TO_EVICT], annotations.get(DO_NOT_DISRUPT)) == expected


def test_only_surplus_pods_leave_safe_ground():
    own, spot = {"key": "team", "operator": "Exists"}, {"key": "spot", "operator": "Exists"}
    pod = {"priorityClassName": "high", "priority": 9, "nodeSelector": {"capacity": "reserved", "gpu": "h100"}}
    pod |= {"tolerations": [own], "affinity": requiring([ARM, RESERVED])}
    surplus = {"priorityClassName": "low", "nodeSelector": {"capacity": "spot"}, "tolerations": [spot]}
    job = make_job(minReplicas=1, container=GPUS, pod=pod, surplus={**surplus, "labels": {"tier": "cheap"}})
    job.status.ledger.surplus = frozenset([1])
    safe, extra, coordinator = worker_pod(job, 0, []), worker_pod(job, 1, []), coordinator_pod(job, 0, [], CONFIG)
    assert pod.items() <= safe["spec"].items()
    assert extra["metadata"]["labels"] == safe["metadata"]["labels"] | {
        "tier": "cheap",
        "elasticjob.dev/surplus": "true",
    }
    fields = ("priorityClassName", "priority", "nodeSelector", "tolerations")
    assert [*map(extra["spec"].get, fields)] == ["low", None, {"capacity": "spot", "gpu": "h100"}, [own, spot]]
    gpu = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
    assert [*map(coordinator["spec"].get, fields)] == ["high", None, pod["nodeSelector"], [own, gpu]]
    assert coordinator["spec"]["affinity"]["nodeAffinity"][REQUIRED] == pod["affinity"]["nodeAffinity"][REQUIRED]


def test_tokens_differ_by_job_and_holder_and_show_in_no_pod():
    job, again = make_job(), make_job()
    again.metadata.uid = UID + "1"
    tokens = {CONFIG.token(each, holder) for each in (job, again) for holder in ("worker", "operator")}
    assert len(tokens) == 4
    pods = str([worker_pod(job, 0, []), coordinator_pod(job, 0, [], CONFIG)])
    assert not [token for token in tokens if token in pods]


@pytest.mark.parametrize(
    ("host_network", "cidrs", "sources"),
    [
        (False, ("10.0.0.0/8",), [{"podSelector": {"matchLabels": labels(make_job())}}]),
        (
            True,
            ("10.0.0.0/8",),
            [{"podSelector": {"matchLabels": labels(make_job())}}, {"ipBlock": {"cidr": "10.0.0.0/8"}}],
        ),
        (True, (), []),
    ],
)
def test_who_may_reach_the_coordinator(host_network, cidrs, sources):
    policy, of_workers = network_policies(
        make_job(pod={"hostNetwork": host_network}), Config("key", "system", True, cidrs)
    )
    workers, operator = policy["spec"]["ingress"]
    assert workers.get("from", []) == sources
    assert operator["ports"] == [{"port": 29401, "protocol": "TCP"}]
    assert policy["spec"]["policyTypes"] == ["Ingress"]
    assert [rule.get("from", []) for rule in of_workers["spec"]["ingress"]] == [sources]
    (left_out,) = of_workers["spec"]["podSelector"]["matchExpressions"]
    assert left_out["values"] == ["coordinator", *["worker"] * host_network]


def test_everybody_may_reach_the_ports_that_a_worker_declares():
    sidecar = {"ports": [{"containerPort": 53, "protocol": "UDP"}, {"containerPort": "http"}, 7]}
    job = make_job(
        container={"ports": [{"containerPort": 6006}]},
        pod={"initContainers": [sidecar, {"ports": 1}]},
        template={"metadata": {"annotations": {"prometheus.io/port": "9090"}}},
    )
    ports = [{"port": 53, "protocol": "UDP"}, {"port": 6006, "protocol": "TCP"}, {"port": 9090, "protocol": "TCP"}]
    assert network_policies(job, CONFIG)[1]["spec"]["ingress"][1] == {"ports": ports}


def test_only_a_pod_without_the_hook_gets_an_init_container_and_that_takes_no_gpu():
    assert "initContainers" not in worker_pod(make_job(rendezvous={"backend": "C10d"}), 0, [])["spec"]
    resources = {"limits": {"nvidia.com/gpu": 8, "memory": "1Gi"}}
    (init,) = worker_pod(make_job(container={"command": None, "resources": resources}), 0, [])["spec"]["initContainers"]
    assert init["resources"] == {"requests": {}, "limits": {"memory": "1Gi"}}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "default"),
        ({"resize": {"attach": {}}}, "2 pods"),
        ({"resize": {"attach": {"globalBatch": 64}}}, "64"),
        ({"resize": {"attach": {"enabled": False}}}, None),
        ({"rendezvous": {"backend": "C10d"}}, None),
    ],
)
def test_a_new_job_is_attached_by_default(settings, expected):
    job = Passes([], replicas=2, **settings).job
    assert variables(worker_pod(job, 0, [])).get("ELASTICJOB_ATTACH") == expected
