"""Who starts a job's processes, and how many."""

from elasticjob_api import Object
from elasticjob_api.conversion import launcher, values, variables
from elasticjob_api.conversion.findings import ConversionError, quote
from elasticjob_api.conversion.replicas import Replicas
from elasticjob_api.conversion.section import Section

_MAX_PROCESSES = 4096
_NPROC_VARIABLE = "PET_NPROC_PER_NODE"
_TORCHRUN_ONLY_FLAGS = ("nproc-per-node", "nnodes", "standalone", "rdzv-backend", "rdzv-endpoint")


def read_process_count(spec: Section, key: str = "nprocPerNode") -> int | str | None:
    if key not in spec:
        return None
    value = spec.take(key)
    if value in ("auto", "cpu", "gpu"):
        return str(value)
    return values.integer(value, spec.at(key), 1, _MAX_PROCESSES)


def convert(
    sets: list[Replicas],
    processes: int | str | None,
    provided: variables.Provided,
    *,
    expects_launcher: bool,
    always_provided: bool = True,
) -> Object:
    """Returns the spec's launcher and nprocPerNode, and changes the templates to suit."""
    launched = [_runs_launcher(replicas, expected=expects_launcher or processes is not None) for replicas in sets]
    if any(launched) != all(launched):
        path = (*sets[-1].trainer_path, "command")
        raise ConversionError(path, "only one kind of pod runs a launcher; use torchrun in all of them or in none")
    if not any(launched):
        for replicas in sets:
            _use_operator_launcher(replicas, processes)
        return {"launcher": "Operator", "nprocPerNode": 1}
    for replicas in sets:
        launcher.adapt(replicas)
        launcher_in_file = always_provided and "command" in replicas.trainer and not replicas.command_line.has_launcher
        variables.add_provided(replicas, provided, launcher_in_file)
    return _process_count(sets, processes)


def _runs_launcher(replicas: Replicas, expected: bool) -> bool:
    trainer, line = replicas.trainer, replicas.command_line
    if line.has_launcher or line.is_plain_python:
        return line.has_launcher
    expected = expected or any(flag.name in _TORCHRUN_ONLY_FLAGS for flag in line.flags)
    program = "the command" if "command" in trainer else "the image's ENTRYPOINT"
    if expected:
        assumption = f"{program} runs torchrun; if it does not, set launcher: Operator and nprocPerNode: 1"
    else:
        assumption = f"{program} runs no launcher; if it does, remove launcher and nprocPerNode"
    replicas.note("command", f"assumed that {assumption}")
    return expected


def _use_operator_launcher(replicas: Replicas, processes: int | str | None) -> None:
    instead = "" if processes in (None, 1) else f" (not {processes}, which only a launcher would have read)"
    replicas.note("command", f"set launcher: Operator, which runs it once in each pod as before{instead}")
    if "command" not in replicas.trainer:
        replicas.note(
            "command",
            "is not set, so the image's ENTRYPOINT must be Python, and the image's PYTHONPATH is hidden; "
            "to avoid both limits, copy the ENTRYPOINT into command",
        )
    variables.expand_per_process(replicas)


def _counts_own_processes(replicas: Replicas) -> bool:
    value = replicas.command_line.value_of("nproc-per-node")
    return replicas.command_line.has_accelerate or (value is not None and _NPROC_VARIABLE not in value)


def _process_count(sets: list[Replicas], processes: int | str | None) -> Object:
    """In the source, a flag in the command overrides the field. Here, the field would override the flag."""
    if processes is not None and not any(_counts_own_processes(replicas) for replicas in sets):
        return {"nprocPerNode": processes}
    for replicas in sets:
        trainer = replicas.trainer
        if _counts_own_processes(replicas):
            if processes is not None:
                replicas.note("command", f"sets its own process count, so nprocPerNode: {processes} is dropped")
        elif processes is not None:
            trainer.setdefault("env", []).append({"name": _NPROC_VARIABLE, "value": str(processes)})
            replicas.note("env", f"added {_NPROC_VARIABLE}, since nprocPerNode applies to only some of the pods")
        elif replicas.uncounted_gpus and not replicas.has_gpus:
            unknown = f"{quote(replicas.uncounted_gpus[0])} is not a number of GPUs"
            replicas.note("resources", f"{unknown}, so a pod runs one process; nprocPerNode: gpu runs one per GPU")
        elif not replicas.has_gpus:
            replicas.note("resources", "with no GPU limit, a pod runs one process; nprocPerNode: auto runs one per CPU")
    return {}
