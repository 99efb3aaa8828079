"""TrainJob, JobSet, Job and HyperPodPyTorchJob."""

import copy

import pytest
import yaml
from click.testing import CliRunner

from elasticjob_api.conversion.convert import ConversionError, convert
from elasticjob_api.spec import Spec
from elasticjob_api.template import PodTemplate
from kubectl_elasticjob.cli import main
from tests.unit.api.test_conversion import paths

TRAINER_API = "trainer.kubeflow.org/v1alpha1"
INDEX = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}


def template(pod=None, **container):
    container = {"name": "node", "image": "example/train", "command": ["torchrun", "train.py"], **container}
    return {"spec": {"containers": [container], **(pod or {})}}


def document(api_version, kind, spec, name="demo"):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def job(pods=None, size=2, **spec):
    spec = {
        "completionMode": "Indexed",
        "completions": size,
        "parallelism": size,
        "template": pods or template(),
        **spec,
    }
    return document("batch/v1", "Job", spec)


def part(name, pods=None, size=2, step=None, **fields):
    metadata = step and {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": step}}
    return {"name": name, "template": {"metadata": metadata, "spec": job(pods, size)["spec"]}, **fields}


def jobset(*parts, **spec):
    return document("jobset.x-k8s.io/v1alpha2", "JobSet", {"replicatedJobs": list(parts), **spec})


def runtime(pods=None, others=(), kind="ClusterTrainingRuntime", **spec):
    jobs = {"replicatedJobs": [*others, part("node", pods, size=1, step="trainer")]}
    return document(
        TRAINER_API, kind, {"mlPolicy": {"numNodes": 3, "torch": {}}, "template": {"spec": jobs}, **spec}, "rt"
    )


def trainjob(**spec):
    return document(TRAINER_API, "TrainJob", {"runtimeRef": {"name": "rt"}, **spec})


def hyperpod(pods=None, replica=None, **spec):
    pods = pods or template(command=["hyperpodrun", "train.py"])
    spec["replicaSpecs"] = [{"name": "pods", "replicas": 4, "template": pods, **(replica or {})}]
    return document("sagemaker.amazonaws.com/v1", "HyperPodPyTorchJob", spec)


def converted(*sources):
    """The spec, its training container and the notices."""
    untouched = copy.deepcopy(sources)
    result = convert(*sources)
    assert sources == untouched
    spec = result.job["spec"]
    trainer = Spec.model_validate(spec).template.trainer.to_json()
    return spec, trainer, "\n".join(map(str, result.notices))


def env_of(trainer):
    return {entry["name"]: entry.get("value") for entry in trainer.get("env", [])}


def run(tmp_path, *files):
    for index, documents in enumerate(files):
        (tmp_path / f"{index}.yaml").write_text(yaml.safe_dump_all(documents))
    result = CliRunner().invoke(main, ["convert", *(str(tmp_path / f"{index}.yaml") for index in range(len(files)))])
    return [each["kind"] for each in yaml.safe_load_all(result.stdout)], result.stderr.replace(f"{tmp_path}/", "")


def test_a_jobs_launcher_can_read_its_flags_without_an_index():
    env = [{"name": "NODE", "valueFrom": INDEX}, {"name": "MASTER_ADDR", "value": "demo-0.peers"}]
    command = ["sh", "-c", "torchrun --node-rank=$NODE --master-addr=$MASTER_ADDR a.py $JOB_COMPLETION_INDEX"]
    pods = template({"subdomain": "peers"}, command=command, env=env)
    pods["spec"]["containers"].insert(0, {"name": "proxy", "image": "proxy"})
    pods["metadata"] = {"labels": {"controller-uid": "1", "app": "a"}}
    spec, trainer, told = converted(job(pods, 3, backoffLimit=5, ttlSecondsAfterFinished=9, selector={"a": "b"}))
    assert env_of(trainer) == {"NODE": "0", "MASTER_ADDR": "localhost", "JOB_COMPLETION_INDEX": "0"}
    assert (spec["replicas"], spec["failurePolicy"], spec["ttlSecondsAfterFinished"]) == (3, {"maxRestarts": 5}, 9)
    assert spec["template"]["metadata"]["labels"] == {"app": "a"}
    assert "subdomain" not in spec["template"]["spec"] and "removed subdomain" in told and "selector" not in told


def test_a_plain_script_gets_its_real_rank_in_place_of_the_index():
    env = [{"name": "NODE", "valueFrom": INDEX}, {"name": "MASTER_ADDR", "value": "demo-0.peers"}]
    spec, trainer, _ = converted(job(template(command=["python", "a.py", "$(NODE)", "$(NODES)"], env=env)))
    assert (spec["launcher"], env_of(trainer)) == ("Operator", {})
    assert trainer["command"] == ["sh", "-c", "exec python a.py \"${RANK}\" '$(NODES)'"]


def test_a_jobs_rules_for_exit_codes_are_kept():
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
        {"action": "FailIndex", "onExitCodes": {"operator": "NotIn", "values": [0, 42]}},
        {"action": "FailJob", "onExitCodes": {"containerName": "proxy", "operator": "In", "values": [1]}},
    ]
    spec, _, told = converted(job(podFailurePolicy={"rules": rules}, backoffLimitPerIndex=1, backoffLimit=2**31 - 1))
    kept = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [42]}}
    assert spec["failurePolicy"] == {"maxRestarts": 1, "rules": [kept]}
    assert "rules[0]: dropped" in told and "rules[2]: dropped" in told


def test_a_jobset_keeps_every_training_pod_and_names_the_rest():
    source = jobset(
        part("download", template(command=["wget", "data"]), 1),
        part("a", size=2, replicas=2, dependsOn=[{"name": "download", "status": "Complete"}]),
        part("b", size=1),
        part("worker", template(image="example/leader"), 1),
        failurePolicy={"maxRestarts": 7, "rules": [{"action": "FailJobSet"}]},
        volumeClaimPolicies=[{}],
        suspend=True,
    )
    spec, _, told = converted(source)
    assert (spec["replicas"], spec["failurePolicy"], spec["suspend"]) == (5, {"maxRestarts": 7}, True)
    assert [(group["name"], group["replicas"]) for group in spec["groups"]] == [("set-0", 1)]
    for field in ("replicatedJobs[0]", "dependsOn", "failurePolicy.rules", "volumeClaimPolicies"):
        assert f"{field}: dropped" in told


def test_what_only_the_old_controllers_acted_on_is_named():
    shard = {"name": "fetch", "image": "fetch", "command": ["fetch", "$(JOB_COMPLETION_INDEX)"]}
    source = jobset(part("a", template({"initContainers": [shard]})), suspend=True)
    source["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "team"}
    source["metadata"]["annotations"] = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}
    spec, _, told = converted(source)
    assert "suspend" not in spec and "spec.suspend: dropped" in told
    assert "exclusive-topology']: dropped" in told
    assert "uses JOB_COMPLETION_INDEX outside the training command" in told


PATCH = {
    "nodeSelector": {"b": "2"},
    "tolerations": [{"key": "new"}],
    "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    "containers": [{"name": "node", "volumeMounts": [{"name": "data", "mountPath": "/data"}]}],
}
JOB_PATCH = {"name": "node", "template": {"spec": {"template": {"spec": PATCH}}}}
JOBSET_PATCH = {"metadata": {"labels": {"team": "a"}}, "spec": {"replicatedJobs": [JOB_PATCH]}}
PATCHES = [
    {"podSpecOverrides": [{"targetJobs": [{"name": "node"}], **PATCH}], "labels": {"team": "a"}},
    {"podTemplateOverrides": [{"targetJobs": [{"name": "node"}], "spec": PATCH}], "labels": {"team": "a"}},
    {"runtimePatches": [{"manager": "me", "trainingRuntimeSpec": {"template": JOBSET_PATCH}}]},
]


@pytest.mark.parametrize("patches", PATCHES)
def test_a_trainjob_changes_its_runtime_as_kubeflow_does(patches):
    pod = {"nodeSelector": {"a": "1"}, "tolerations": [{"key": "old"}], "volumes": [{"name": "data", "emptyDir": {}}]}
    env = [{"name": "A", "value": "old"}, {"name": "B", "value": "old"}]
    pods = template(pod, env=env, resources={"limits": {"memory": "1Gi"}})
    changes = {"image": "mine", "env": [{"name": "B", "value": "new"}], "resourcesPerNode": {"limits": {"cpu": 2}}}
    sources = trainjob(trainer={"numNodes": 5, **changes}, **patches), runtime(pods, podGroupPolicy={"volcano": {}})
    spec, trainer, told = converted(*sources)
    assert (spec["replicas"], spec["scheduling"], trainer["image"]) == (5, {"gang": "Volcano"}, "mine")
    assert env_of(trainer) == {"A": "old", "B": "new"}
    assert trainer["resources"] == {"limits": {"memory": "1Gi", "cpu": 2}}
    assert trainer["volumeMounts"] == PATCH["containers"][0]["volumeMounts"]
    expected = [{"a": "1", "b": "2"}, PATCH["tolerations"], PATCH["volumes"]]
    assert [spec["template"]["spec"][key] for key in pod] == expected
    assert convert(*sources).job["metadata"]["labels"] == {"team": "a"}
    assert "dropped" not in told


@pytest.mark.parametrize(
    ("trainer", "processes"),
    [
        ({}, 1),
        ({"numProcPerNode": 3}, 3),
        ({"numProcPerNode": "auto", "resourcesPerNode": {"requests": {"cpu": "2500m"}, "limits": {"cpu": 8}}}, 3),
        ({"resourcesPerNode": {"limits": {"cpu": 8, "nvidia.com/gpu": 2}}}, None),
        ({"resourcesPerNode": {"limits": {"cpu": 8, "nvidia.com/gpu.shared": 1}}}, None),
        ({"resourcesPerNode": {"limits": {"cpu": 8, "nvidia.com/gpu": "0"}}}, 8),
        ({"resourcesPerNode": {"limits": {"cpu": 8, "aliyun.com/gpu-mem": 16}}}, "auto"),
        ({"resourcesPerNode": {"limits": {"cpu": 8, "nvidia.com/mig-1g.5gb": 1}}}, "auto"),
    ],
)
def test_a_trainjob_keeps_its_number_of_processes(trainer, processes):
    spec, _, _ = converted(trainjob(trainer=trainer), runtime())
    assert (spec["replicas"], spec.get("nprocPerNode")) == (3, processes)


@pytest.mark.parametrize(("resource", "gpus"), [("nvidia.com/gpu.shared", 2), ("aliyun.com/gpu-mem", 0)])
def test_a_limit_gives_the_number_of_processes_only_if_it_counts_gpus(resource, gpus):
    template = {"spec": {"containers": [{"name": "a", "image": "a", "resources": {"limits": {resource: 2}}}]}}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "a"}}
    spec, _, told = converted(job | {"spec": {"completionMode": "Indexed", "completions": 1, "template": template}})
    assert PodTemplate.model_validate(spec["template"]).trainer.gpus == gpus
    assert ("is not a number of GPUs" in told) == (not gpus)


def test_a_runtime_may_be_in_another_file_and_each_notice_names_its_own_file(tmp_path):
    source = trainjob(initializer={"dataset": {"storageUri": "hf://a"}}, trainer={"command": ["./start"]})
    fetch = part("fetch", step="dataset-initializer")
    kinds, told = run(tmp_path, [source], [runtime(others=[fetch]), runtime(kind="TrainingRuntime")])
    assert kinds == ["ElasticJob"]
    files = {line.split(": ")[1]: line.split(":")[0] for line in told.splitlines()}
    assert files["spec.initializer"] == files["spec.trainer.command"] == "0.yaml"
    assert files["spec.template.spec.replicatedJobs[0]"] == "1.yaml"


def test_a_trainjob_without_its_runtime_is_told_how_to_get_it(tmp_path):
    kinds, told = run(tmp_path, [trainjob(), runtime(kind="TrainingRuntime")])
    assert kinds == []
    assert told.startswith(
        "0.yaml:7:5: error: spec.runtimeRef.name: the ClusterTrainingRuntime 'rt' is not in the input"
    )
    assert "kubectl get clustertrainingruntime rt -o yaml" in told


def test_jobs_that_do_other_work_pass_through(tmp_path):
    hidden, plain = job(template(command=["./start.sh"])), job(completionMode=None)
    kinds, told = run(tmp_path, [hidden, plain, job()])
    assert kinds == ["Job", "Job", "ElasticJob"] and told.count("copied as it is") == 1
    assert run(tmp_path, [hidden, plain])[0] == ["ElasticJob", "Job"]
    assert "error: spec.completionMode: must be Indexed" in run(tmp_path, [plain])[1]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            ["hyperpodrun", "--pre-train-args", "a b", "--tee=3", "--inprocess-restart", "a.py", "--server-port=1"],
            ["torchrun", "--tee=3", "a.py", "--server-port=1"],
        ),
        (
            ["sh", "-c", "exec /bin/hyperpodrun --server-host ${H} \\\n --post-train-args='a b' --tee 3 a.py"],
            ["sh", "-c", "exec /bin/torchrun --tee 3 a.py"],
        ),
    ],
)
def test_hyperpodrun_becomes_torchrun_without_its_own_flags(command, expected):
    _, trainer, told = converted(hyperpod(template(command=command)))
    assert trainer["command"] == expected
    assert "which only hyperpodrun has" in told


def test_hyperpods_policies_are_kept():
    elastic = {"minReplicas": 2, "replicaIncrementStep": 2, "gracefulShutdownTimeoutInSeconds": 600}
    policy = {"jobMaxRetryCount": 9, "ttlSecondsAfterFinished": -1, "logMonitoringConfiguration": [{}]}
    spec, _, told = converted(
        hyperpod(None, {"maxReplicas": 7}, elasticPolicy=elastic, runPolicy=policy, nprocPerNode="8")
    )
    del spec["template"]
    assert spec == {
        "replicas": 4,
        "minReplicas": 2,
        "maxReplicas": 7,
        "nprocPerNode": 8,
        "resize": {"allowedSizes": [2, 4, 6], "drainSeconds": 600},
        "failurePolicy": {"maxRestarts": 9},
    }
    assert "logMonitoringConfiguration: dropped" in told
    spec, _, _ = converted(hyperpod(replica={"spares": 2}))
    assert (spec["replicas"], spec["resize"]) == (6, {"allowedSizes": [4]})


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([job(parallelism=1)], "spec.parallelism: is 1, so the pods never all run at once; set it to 2"),
        ([job(template(command=["python", "shard.py"]))], "command: runs no torchrun"),
        ([jobset()], "spec.replicatedJobs: must have from 1"),
        ([jobset(part("a"), part("b", dependsOn=[{"name": "a", "status": "Complete"}]))], "trains after another"),
        ([trainjob(), runtime(mlPolicy={"mpi": {}})], "runtime.spec.mlPolicy.mpi: only a torch runtime"),
        ([trainjob(), runtime(template(command=["tune", "run"]))], "adds a recipe"),
        ([trainjob(trainer={"image": "<image>"}), runtime()], "^spec.trainer.image: .* placeholder"),
        ([hyperpod(elasticPolicy={"minReplicas": 2, "replicaDiscreteValues": [1, 8]})], "one of them from 2 to 4"),
    ],
)
def test_refusals_name_the_cause(sources, message):
    with pytest.raises(ConversionError, match=message):
        convert(*sources)


def busy():
    env, limits = [{"name": "A", "valueFrom": copy.deepcopy(INDEX)}], {"limits": {"cpu": 1}}
    return template(command=["hyperpodrun", "--pre-train-args", "a"], args=["torchrun"], env=env, resources=limits)


@pytest.mark.parametrize(
    "sources",
    [
        [job(busy(), podFailurePolicy={"rules": [{"action": "Count", "onExitCodes": {"values": [1]}}]})],
        [jobset(part("a", busy(), dependsOn=[{"name": "b", "status": "Complete"}]), failurePolicy={"maxRestarts": 1})],
        [hyperpod(busy(), elasticPolicy={"replicaDiscreteValues": [4]}, runPolicy={"jobMaxRetryCount": 1})],
        [trainjob(trainer={"command": ["python"], "env": [{"name": "B"}]}, **PATCHES[1]), runtime(busy())],
    ],
)
def test_any_field_of_any_shape_converts_or_is_refused_in_one_line(sources):
    refusals, sources = [], copy.deepcopy(sources)
    for *parents, last in (path for path in list(paths(sources)) if len(path) > 1):
        holder = sources
        for key in parents:
            holder = holder[key]
        original = holder[last]
        for holder[last] in (None, -1, "a\nb", [[]], {1: {}}):
            try:
                convert(*sources)
            except ConversionError as error:
                refusals.append(str(error))
        holder[last] = original
    assert len(refusals) > 80
    assert not [refusal for refusal in refusals if "\n" in refusal]
