"""Kubeflow Trainer's TrainJob, together with the runtime that it names."""

import math
import re

from elasticjob.protocol.settings import MAX_PODS
from elasticjob_api import Object
from elasticjob_api.conversion import (
    batch_job,
    indexed_environment,
    jobset,
    kubeflow_environment,
    launch,
    metadata,
    pod_fields,
    pod_sets,
    replicas,
    run_policy,
    trainjob_patches,
    values,
)
from elasticjob_api.conversion.findings import ConversionError, Notice, quote
from elasticjob_api.conversion.replicas import Replicas
from elasticjob_api.conversion.section import Section

API_VERSION, KIND = "trainer.kubeflow.org/v1alpha1", "TrainJob"
RUNTIME = "runtime"  # the first step of a path that leads into the runtime

_CLUSTER_RUNTIME, _LOCAL_RUNTIME = "ClusterTrainingRuntime", "TrainingRuntime"
_STEP_LABEL = "trainer.kubeflow.org/trainjob-ancestor-step"
_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"
_TRAINER, _PORT = "node", 29500
_TRAINER_FIELDS = {
    "image": "image",
    "command": "command",
    "args": "args",
    "env": "env",
    "resources": "resourcesPerNode",
}


def is_runtime(document: Object) -> bool:
    return document.get("apiVersion") == API_VERSION and document.get("kind") in (_CLUSTER_RUNTIME, _LOCAL_RUNTIME)


def uses(job: Object, runtime: Object) -> bool:
    kind = values.peek(job, "spec", "runtimeRef", "kind") or _CLUSTER_RUNTIME
    name = values.peek(job, "spec", "runtimeRef", "name")
    ours, theirs = (values.peek(each, "metadata", "namespace") for each in (job, runtime))
    is_visible = kind == _CLUSTER_RUNTIME or ours == theirs or None in (ours, theirs)
    return (
        is_runtime(runtime)
        and (runtime["kind"], values.peek(runtime, "metadata", "name")) == (kind, name)
        and is_visible
    )


def convert(spec: Section, job_metadata: Object, job_name: str, runtime: Object | None) -> Object:
    """Adds to `job_metadata` what the runtime would have put on the JobSet."""
    runtime_spec = _open_runtime(spec.required_section("runtimeRef"), runtime, job_metadata.get("namespace"))
    policy, template = runtime_spec.section("mlPolicy"), runtime_spec.required_section("template")
    runtime_nodes, is_torch, torch = policy.integer("numNodes", 1, MAX_PODS), "torch" in policy, policy.section("torch")
    if policy.unread:
        raise ConversionError(
            policy.at(min(policy.unread)), "only a torch runtime can be converted; use one such as torch-distributed"
        )
    set_spec = template.required_section("spec")
    name, job_spec = _trainer_job(set_spec)
    patches, more_metadata = trainjob_patches.read(spec, name)
    inherited: Object = {}
    for section in [template.section("metadata"), *more_metadata]:
        inherited = trainjob_patches.merge(inherited, metadata.labels_and_annotations(section))
    job_metadata.update(trainjob_patches.merge(inherited, job_metadata))

    trainer = spec.section("trainer")
    overridden = [ours for ours, theirs in _TRAINER_FIELDS.items() if theirs in trainer]
    runtime_pods = job_spec.integer("parallelism", 1, MAX_PODS)
    job_spec.take("completions")
    pods = trainer.integer("numNodes", 1, MAX_PODS) or runtime_nodes or runtime_pods or 1
    workers = _read_pods(job_spec, pods, [*patches, _trainer_patch(trainer)])
    if workers.trainer.get("command") == ["tune", "run"]:
        raise ConversionError(
            trainer.at("command"),
            "is `tune run`, to which Kubeflow adds a recipe; write the whole command with torchrun",
        )
    counts = [launch.read_process_count(each, "numProcPerNode") for each in (trainer, torch)]
    processes = _process_count(counts[0] or counts[1], workers) if is_torch else None
    indexed_environment.adapt(workers, job_name, pods, has_launcher=not workers.command_line.is_plain_python)
    provided = kubeflow_environment.torchrun_variables(pods, _PORT) | {indexed_environment.INDEX_VARIABLE: 0}
    elastic = torch.section("elasticPolicy")
    limits = [*batch_job.read_limits(job_spec), jobset.read_limit(set_spec), elastic.integer("maxRestarts")]
    converted = {
        "replicas": pods,
        **replicas.read_bounds(elastic, pods, keys=("minNodes", "maxNodes")),
        **launch.convert([workers], processes, provided, expects_launcher=True),
        **pod_sets.failure_policy([workers], limits),
        **(run_policy.lifetime(job_spec) | run_policy.lifetime(set_spec) | run_policy.lifetime(spec)),
        **_scheduling(runtime_spec.section("podGroupPolicy"), inherited),
        "template": workers.template,
    }
    spec.drop("initializer", "download the data and the model to the volume first, or in an init container")
    torch.drop("envInjection", "only the training container gets PET_* variables")
    elastic.drop("metrics", "no HorizontalPodAutoscaler is created; you can create one for the ElasticJob")
    batch_job.drop_rest(job_spec)
    jobset.drop_rest(set_spec)
    for section in (trainer, elastic, torch, template, runtime_spec):
        section.drop_rest()
    # A notice about a field that the TrainJob has set belongs there, and not in the runtime.
    moved = {(*workers.trainer_path, field): trainer.at(_TRAINER_FIELDS[field]) for field in overridden}
    spec.notices[:] = [Notice(moved.get(notice.path, notice.path), notice.message) for notice in spec.notices]
    return converted


def _open_runtime(reference: Section, runtime: Object | None, namespace: str | None) -> Section:
    reference.require("name")
    name, kind = reference.text("name"), reference.text("kind") or _CLUSTER_RUNTIME
    if kind not in (_CLUSTER_RUNTIME, _LOCAL_RUNTIME):
        raise ConversionError(
            reference.at("kind"), f"must be {_CLUSTER_RUNTIME} or {_LOCAL_RUNTIME}, not {quote(kind)}"
        )
    if runtime is None:
        where = f" -n {namespace}" if namespace and kind == _LOCAL_RUNTIME else ""
        word = name if re.fullmatch(r"[a-z0-9][-.a-z0-9]{0,252}", name) else "NAME"
        raise ConversionError(
            reference.at("name"),
            f"the {kind} {quote(name)} is not in the input, and it holds the job's pod template; save it with "
            f"`kubectl get {kind.lower()} {word}{where} -o yaml > runtime.yaml`, and give that file too",
        )
    source = values.without_nulls({"spec": runtime.get("spec")}, (RUNTIME,))
    return Section(source, (RUNTIME,), reference.notices).required_section("spec")


def _trainer_job(set_spec: Section) -> tuple[str, Section]:
    found = None
    for job in set_spec.sections("replicatedJobs"):
        labels = values.peek(job.unread, "template", "metadata", "labels")
        if found or values.peek(labels, _STEP_LABEL) != "trainer":
            jobset.drop_job(job)
            continue
        del labels[_STEP_LABEL]
        job.take("replicas")  # Kubeflow always makes one
        found = job.text("name"), jobset.open_job(job)
    if not found:
        raise ConversionError(
            set_spec.at("replicatedJobs"), f"no job trains; give one the label {_STEP_LABEL}: trainer"
        )
    return found


def _trainer_patch(trainer: Section) -> Object:
    given = {key: trainer.take(key) for key in ("image", "command", "args", "env") if key in trainer}
    container, resources = pod_fields.typed(given, trainer.path), trainer.section("resourcesPerNode")
    if resources.unread:
        container["resources"] = pod_fields.typed(resources.unread, resources.path)
    return {"spec": {"containers": [{"name": _TRAINER, **container}]}} if container else {}


def _read_pods(job_spec: Section, pods: int, patches: list[Object]) -> Replicas:
    source = job_spec.required_section("template")
    template = pod_fields.typed(source.unread, source.path)
    for patch in patches:
        template = trainjob_patches.merge(template, patch)
    job_spec.unread["template"] = template
    return batch_job.read_pods(job_spec, pods, _TRAINER)


def _process_count(asked: int | str | None, workers: Replicas) -> int | str | None:
    """Without GPUs, Kubeflow counts the cores that the pod asks for. torchrun would count those of the node."""
    if isinstance(asked, int) or asked == "gpu":
        return asked
    if workers.has_gpus and asked != "cpu":
        return None
    if workers.uncounted_gpus and asked != "cpu":
        return "auto"  # torchrun counts the GPUs that the pod sees
    resources = workers.trainer.get("resources", {})
    cores = values.peek(resources, "requests", "cpu") or values.peek(resources, "limits", "cpu")
    amount = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]*)?)(m?)", str(cores))
    return max(1, math.ceil(float(amount[1]) / (1000 if amount[2] else 1))) if amount else 1


def _scheduling(policy: Section, inherited: Object) -> Object:
    scheduling = {}
    for key, gang in (("coscheduling", "SchedulerPlugins"), ("volcano", "Volcano")):
        if key in policy:
            scheduling["gang"] = gang
            policy.section(key).drop_rest("ElasticJob's PodGroup has no such setting")
    policy.drop_rest()
    if scheduling.get("gang") == "Volcano" and (queue := values.peek(inherited, "annotations", _VOLCANO_QUEUE)):
        scheduling["queue"] = queue
    return {"scheduling": scheduling} if scheduling else {}
