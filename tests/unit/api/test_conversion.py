import copy
import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elasticjob_api.conversion import replicas
from elasticjob_api.conversion.convert import ConversionError, convert, is_convertible
from elasticjob_api.spec import Spec

WORKER = ("spec", "pytorchReplicaSpecs", "Worker")
CONTAINER = (*WORKER, "template", "spec", "containers", 0)


def pods(count=2, restart=None, pod=None, **container):
    container = {"name": "pytorch", "image": "example/train", "command": ["torchrun", "train.py"], **container}
    template = {"spec": {"containers": [container], **(pod or {})}}
    return {"replicas": count, "restartPolicy": restart, "template": template}


def pytorchjob(worker=None, master=None, name="demo", **spec):
    spec["pytorchReplicaSpecs"] = {"Master": master, "Worker": worker or pods()}
    return {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": name}, "spec": spec}


def torchelastic(worker=None, **spec):
    spec = {"rdzvEndpoint": "etcd:2379", "replicaSpecs": {"Worker": worker or pods()}, **spec}
    return {"apiVersion": "elastic.pytorch.org/v1alpha1", "kind": "ElasticJob", "metadata": {"name": "a"}, "spec": spec}


def spec_of(document):
    return convert(document).job["spec"]


def trainer_of(document):
    return spec_of(document)["template"]["spec"]["containers"][0]


def env_of(document):
    return {entry["name"]: entry["value"] for entry in trainer_of(document).get("env", [])}


def told(document):
    return "\n".join(map(str, convert(document).notices))


def test_only_the_source_kinds_are_convertible():
    ours = convert(pytorchjob()).job
    assert (ours["apiVersion"], ours["kind"]) == ("elasticjob.dev/v1alpha1", "ElasticJob")
    documents = [pytorchjob(), torchelastic(), ours, {"kind": []}, None]
    assert list(map(is_convertible, documents)) == [True, True, False, False, False]


def test_the_pod_limit_is_the_apis():
    assert Spec.model_json_schema()["properties"]["replicas"]["maximum"] == replicas.MAX_PODS


@settings(max_examples=60)
@given(st.integers(1, 50), st.integers(0, 50), st.integers(0, 50), st.sampled_from([None, 1, 2]), st.booleans())
def test_counts_bounds_resources_and_volumes_are_kept(workers, below, above, master_gpus, quoted):
    number = str if quoted else int
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]

    def with_gpus(count, gpus):
        return pods(number(count), pod={"volumes": volumes}, resources={"limits": {"nvidia.com/gpu": number(gpus)}})

    masters = 1 if master_gpus else 0
    total = workers + masters
    least, most = max(total - below, 1 + masters), total + above
    policy = {"minReplicas": number(least), "maxReplicas": number(most)}
    source = pytorchjob(with_gpus(workers, 1), master_gpus and with_gpus(1, master_gpus), elasticPolicy=policy)
    untouched = copy.deepcopy(source)

    spec = spec_of(source)

    groups = spec.get("groups", [])
    grouped = sum(group["replicas"] for group in groups)
    assert [group["name"] for group in groups] == (["master"] if master_gpus == 2 else [])
    assert [spec[key] + grouped for key in ("minReplicas", "replicas", "maxReplicas")] == [least, total, most]
    pod_specs = [each["template"]["spec"] for each in [*groups, spec] for _ in range(each["replicas"])]
    gpus = [pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] for pod in pod_specs]
    assert gpus == [master_gpus] * masters + [1] * workers
    assert all(pod["volumes"] == volumes and pod["volumes"] is not volumes for pod in pod_specs)
    assert source == untouched


def paths(value, path=()):
    yield path
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from paths(item, (*path, key))


def busy_pods():
    ports, limits = [{"containerPort": 1}], {"limits": {"cpu": 1}}
    busy = pods(restart="ExitCode", args=["--nnodes=$RANK"], env=[{"name": "A"}], ports=ports, resources=limits)
    busy["template"]["metadata"] = {"labels": {"a": "b"}, "annotations": {"elasticjob.dev/container": "pytorch"}}
    return busy


@pytest.mark.parametrize(
    "source",
    [
        torchelastic(busy_pods(), minReplicas=1, backoffLimit=1),
        pytorchjob(
            busy_pods(),
            pods(1),
            nprocPerNode="2",
            elasticPolicy={"minReplicas": 1, "rdzvBackend": "etcd", "maxRestarts": 1},
            runPolicy={"suspend": True, "schedulingPolicy": {"queue": "q"}},
        ),
    ],
)
def test_any_field_of_any_shape_converts_or_is_refused_in_one_line(source):
    refusals = []
    for *parents, last in list(paths(source))[1:]:
        holder = source
        for key in parents:
            holder = holder[key]
        original = holder[last]
        for holder[last] in (None, True, -1, float("nan"), "", "a\nb", [], [[]], [None], {}, {1: {}}):
            try:
                convert(source)
            except ConversionError as error:
                refusals.append(str(error))
        holder[last] = original
    assert len(refusals) > 200
    assert not [refusal for refusal in refusals if "\n" in refusal]


def test_a_document_that_holds_itself_is_refused():
    source = pytorchjob()
    source["spec"]["again"] = source
    with pytest.raises(ConversionError, match="nested more than 100"):
        convert(source)


def test_a_master_alone_is_the_template():
    spec = spec_of(pytorchjob(pods(0, image="other"), pods(None)))
    assert (spec["replicas"], spec["template"], spec.get("groups")) == (1, pods()["template"], None)


@pytest.mark.parametrize(
    ("policy", "master", "expected"),
    [
        ({}, None, (None, None)),
        ({"minReplicas": 1}, None, (1, 2)),
        ({"maxReplicas": 5}, None, (2, 5)),
        ({"minReplicas": 1, "maxReplicas": 2}, pods(1), (1, 3)),
        ({"minReplicas": 1, "maxReplicas": 4}, pods(1, image="other"), (1, 3)),
    ],
)
def test_bounds_always_fit_the_replicas(policy, master, expected):
    spec = spec_of(pytorchjob(master=master, elasticPolicy=policy))
    assert (spec.get("minReplicas"), spec.get("maxReplicas")) == expected


@pytest.mark.parametrize(
    ("command", "args", "fields", "launcher", "assumed"),
    [
        (["python3", "train.py", "--name=torchrun"], None, {}, "Operator", False),
        (["python", "train.py"], None, {"nprocPerNode": "4"}, "Operator", False),
        (["bash", "-c", "source env.sh && python -m train"], None, {"elasticPolicy": {}}, "Operator", False),
        (["/app/train.py"], None, {}, "Operator", False),
        (None, ["--epochs", "3"], {}, "Operator", True),
        (["bash", "run.sh"], None, {}, "Operator", True),
        (["bash", "run.sh"], None, {"nprocPerNode": "auto"}, None, True),
        (None, ["train.py"], {"elasticPolicy": {}}, None, True),
        (None, ["--nproc_per_node=2", "train.py"], {}, None, True),
        (["accelerate"], ["launch", "train.py"], {}, None, False),
        (["python", "-m"], ["torch.distributed.launch", "train.py"], {}, None, False),
        (["sh", "-c", "cd /app;/opt/bin/torchrun train.py"], None, {}, None, False),
    ],
)
def test_who_launches(command, args, fields, launcher, assumed):
    source = pytorchjob(pods(command=command, args=args), **fields)
    spec = spec_of(source)
    assert spec.get("launcher") == launcher
    assert spec.get("nprocPerNode") == (1 if launcher else fields.get("nprocPerNode"))
    assert ("assumed" in told(source)) == assumed
    assert ("PYTHONPATH is hidden" in told(source)) == bool(launcher and not command)


def test_the_commands_process_count_still_wins():
    own = pods(command=["torchrun", "--nproc-per-node", "8", "train.py"])
    assert "nprocPerNode" not in spec_of(pytorchjob(own, nprocPerNode="2"))
    assert spec_of(pytorchjob(elasticPolicy={"nProcPerNode": 2}))["nprocPerNode"] == 2
    from_field = pods(command=["sh", "-c", "torchrun --nproc_per_node=$PET_NPROC_PER_NODE train.py"])
    assert spec_of(pytorchjob(from_field, nprocPerNode="2"))["nprocPerNode"] == 2
    assert env_of(pytorchjob(master={**own, "replicas": 1}, nprocPerNode="2")) == {"PET_NPROC_PER_NODE": "2"}


def test_a_launchers_flags_parse_without_kubeflows_variables():
    line = "torchrun --nnodes ${PET_NNODES} --node_rank=$RANK --master_port=$(MASTER_PORT) train.py $RANKING"
    worker = pods(command=["bash", "-c", line], env=[{"name": "MASTER_PORT", "value": 1234}])
    assert trainer_of(pytorchjob(worker))["command"][2] == line
    assert env_of(pytorchjob(worker)) == {"MASTER_PORT": "1234", "RANK": "0", "PET_NNODES": "2"}
    in_file = pods(1, command=["bash", "run.sh"])
    assert env_of(pytorchjob(in_file, in_file, nprocPerNode=2))["WORLD_SIZE"] == "2"


def test_a_rank_in_a_plain_command_is_expanded_for_each_process():
    worker = pods(command=["python", "train.py"], args=["--rank=$(RANK)", "it's $HOME", ""])
    shell, flag, line = trainer_of(pytorchjob(worker))["command"]
    echo = line.replace("python", "printf '[%s]'")
    output = subprocess.check_output([shell, flag, echo], env={**os.environ, "RANK": "7"}, text=True)
    assert output == "[train.py][--rank=7][it's $HOME][]"


@pytest.mark.parametrize(
    ("command", "args", "remaining"),
    [
        (
            None,
            ["--nnodes", "1:2", "--standalone", "--nproc_per_node=2", "--rdzv_id=x", "-m", "train", "--nnodes=9"],
            ["--nproc_per_node=2", "-m", "train", "--nnodes=9"],
        ),
        (
            ["sh", "-c"],
            ['PYTHONPATH=/app torchrun \\\n --rdzv-endpoint="$A:1" \\\n --nnodes $(cat n) train.py'],
            ["PYTHONPATH=/app torchrun train.py"],
        ),
    ],
)
def test_rendezvous_settings_go_where_our_hook_cannot_override_them(command, args, remaining):
    env = [{"name": "PET_RDZV_BACKEND", "value": "etcd"}, {"name": "A", "value": "${B}"}]
    trainer = trainer_of(torchelastic(pods(command=command, args=args, env=env)))
    assert (trainer.get("command"), trainer["args"], trainer["env"]) == (command, remaining, env[1:])


def test_a_torchelastic_job_needs_no_etcd_and_has_no_frozen_field():
    worker = pods(command=["python", "-m", "torchelastic.distributed.launch"], args=["--nproc_per_node=4", "a.py"])
    source = torchelastic(worker, rdzvEndpoint="<host>:<port>", minReplicas=1, maxReplicas=3, activeDeadlineSeconds=9)
    spec = spec_of(source)
    (trainer,) = spec.pop("template")["spec"]["containers"]
    assert spec == {"replicas": 2, "minReplicas": 1, "maxReplicas": 3, "activeDeadlineSeconds": 9}
    assert trainer["command"] + trainer["args"] == [
        "python",
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=4",
        "a.py",
    ]
    assert "etcd is no longer needed, and the placeholder" in told(source)


def test_the_run_policy_is_carried_over():
    same = {"activeDeadlineSeconds": 60, "ttlSecondsAfterFinished": 0, "suspend": True}
    spec = spec_of(pytorchjob(runPolicy=same))
    assert spec == {"replicas": 2, "template": pods()["template"], **same}


PERMANENT = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": list(range(1, 128))}}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (pytorchjob(pods(restart="OnFailure")), None),
        (pytorchjob(pods(restart="Never")), {"maxRestarts": 0}),
        (pytorchjob(pods(restart="Never"), elasticPolicy={"maxRestarts": 5}), {"maxRestarts": 5}),
        (pytorchjob(runPolicy={"backoffLimit": 7}, elasticPolicy={"maxRestarts": 5}), {"maxRestarts": 7}),
        (pytorchjob(pods(restart="ExitCode")), {"rules": [PERMANENT]}),
        (torchelastic(pods(restart="ExitCode")), None),
        (torchelastic(pods(command=["torchrun", "--max_restarts=9", "a.py"])), {"maxRestarts": 9}),
    ],
)
def test_restarts(source, expected):
    assert spec_of(source).get("failurePolicy") == expected


def test_the_container_named_pytorch_trains():
    worker = pods(command=["python", "train.py"])
    worker["template"]["spec"]["containers"].insert(0, {"name": "proxy", "image": "proxy", "command": ["torchrun"]})
    spec = spec_of(pytorchjob(worker))
    assert spec["template"]["metadata"] == {"annotations": {"elasticjob.dev/container": "pytorch"}}
    assert spec["launcher"] == "Operator"


def test_what_is_dropped_is_named():
    affinity = {"podAffinity": {"matchLabels": {"training.kubeflow.org/job-name": "demo"}}}
    source = pytorchjob(
        pods(pod={"restartPolicy": "Never", "affinity": affinity}),
        elasticPolicy={"metrics": [{}], "minReplica": 1},
        runPolicy={"schedulingPolicy": {"queue": "night"}, "cleanPodPolicy": "All"},
        colour="red",
    )
    source["metadata"] |= {"finalizers": ["x"], "labels": {"kueue.x-k8s.io/queue-name": "q"}}
    converted = convert(source)
    assert sorted(notice.path[-1] for notice in converted.notices) == [
        *("cleanPodPolicy", "colour", "finalizers", "kueue.x-k8s.io/queue-name", "metrics", "minReplica", "queue"),
        *("resources", "restartPolicy", "restartPolicy", "template"),
    ]
    assert converted.job["metadata"] == {"name": "demo", "labels": {"kueue.x-k8s.io/queue-name": "q"}}
    assert any("Kueue admits the minimum together" in str(notice) for notice in converted.notices)


def test_a_job_from_the_server_converts_like_a_clean_one():
    worker = pods(resources={}, ports=[{"name": "pytorchjob-port", "containerPort": 23456}])
    worker["template"] |= {"apiVersion": "v1", "kind": "Pod", "metadata": {"creationTimestamp": None}}
    stored = pytorchjob(worker, runPolicy={"suspend": False}) | {"status": {"conditions": [None]}}
    applied = {"kubectl.kubernetes.io/last-applied-configuration": "{}"}
    stored["metadata"] |= {"uid": "1", "resourceVersion": "2", "managedFields": [{}], "annotations": applied}
    assert convert(stored).job == convert(pytorchjob()).job


def test_pod_fields_get_their_types():
    def pod(number, mode, yes, word):
        return {
            "securityContext": {"runAsUser": number, "supplementalGroups": [number], "runAsNonRoot": yes},
            "volumes": [{"name": "a", "secret": {"defaultMode": mode}}, {"name": "b", "image": {"reference": "c"}}],
            "nodeSelector": {"priority": word},
            "dnsConfig": {"options": [{"name": "ndots", "value": word}]},
            "initContainers": [{"args": [word], "readinessProbe": {"tcpSocket": {"port": number}}}],
        }

    converted = spec_of(pytorchjob(pods(pod=pod("80", "0644", "true", 2))))["template"]
    assert converted == pods(pod=pod(80, 0o644, True, "2"))["template"]


def test_names_that_the_crd_refuses_are_changed_and_stay_apart():
    sources = [pytorchjob(name=name) for name in ("a.b", "7b", "x" * 60 + "1", "x" * 60 + "2")]
    renamed = [convert(source).job["metadata"]["name"] for source in sources]
    assert [name[:-8] for name in renamed] == ["a-b-", "job-7b-", "x" * 39 + "-", "x" * 39 + "-"]
    assert len(set(renamed)) == 4
    assert f"metadata.name: changed to {renamed[0]}" in told(sources[0])
    assert convert(pytorchjob() | {"metadata": {"generateName": "run-"}}).job["metadata"] == {"generateName": "run-"}


def test_a_masked_registry_is_not_a_placeholder():
    assert trainer_of(pytorchjob(pods(image="xxxxxxxxxxxx.example.com/a")))["image"] == "xxxxxxxxxxxx.example.com/a"


@pytest.mark.parametrize(
    ("source", "path", "message"),
    [
        (pytorchjob(name="<job>"), ("metadata", "name"), "placeholder"),
        (pytorchjob(name="My_Job"), ("metadata", "name"), "not a valid name"),
        (pytorchjob(pods("${NODES}")), (*WORKER, "replicas"), "placeholder"),
        (pytorchjob(pods(1.5)), (*WORKER, "replicas"), "whole number"),
        (pytorchjob(pods(0)), WORKER[:2], "from 1 to 10000 replicas"),
        (pytorchjob(pods(image="a:{{ tag }}")), (*CONTAINER, "image"), "placeholder"),
        (pytorchjob(pods(image=None)), (*CONTAINER, "image"), "is missing"),
        (pytorchjob(pods(args=[True])), (*CONTAINER, "args", 0), "put it in quotes"),
        (pytorchjob(master=pods(1, command=["python", "a.py"])), (*CONTAINER, "command"), "only one kind of pod"),
        (torchelastic(minReplicas=3), ("spec", "minReplicas"), "above the number of replicas"),
        (torchelastic(maxReplicas=1), ("spec", "maxReplicas"), "below the number of replicas"),
        (torchelastic(replicaSpecs={"Chief": pods()}), ("spec", "replicaSpecs", "Chief"), "not a replica type"),
    ],
)
def test_refusals_name_the_field(source, path, message):
    with pytest.raises(ConversionError, match=message) as refusal:
        convert(source)
    assert refusal.value.path == path
