"""A replica spec, which all source kinds share: a count, a restart policy and a pod template."""

import re
from dataclasses import dataclass

from elasticjob.protocol.settings import MAX_PODS
from elasticjob_api import Object, gpus, names
from elasticjob_api.command import CommandLine, Flag
from elasticjob_api.conversion import metadata, pod_fields
from elasticjob_api.conversion.findings import ConversionError, Notice, Path, quote
from elasticjob_api.conversion.section import Section

_RESTART_POLICIES = ("Always", "OnFailure", "Never", "ExitCode")


@dataclass(frozen=True)
class Replicas:
    count: int
    restart_policy: str
    template: Object
    trainer_index: int
    source: Section

    @property
    def trainer(self) -> Object:
        container: Object = self.template["spec"]["containers"][self.trainer_index]
        return container

    @property
    def command_line(self) -> CommandLine:
        return CommandLine(self.trainer.get("command"), self.trainer.get("args"))

    @property
    def has_gpus(self) -> bool:
        return any(gpus.counted(self._limits).values())

    @property
    def uncounted_gpus(self) -> list[str]:
        return gpus.uncounted(self._limits)

    @property
    def _limits(self) -> Object:
        limits: Object = self.trainer.get("resources", {}).get("limits", {})
        return limits

    @property
    def trainer_path(self) -> Path:
        return (*self.source.path, "template", "spec", "containers", self.trainer_index)

    def remove_flags(self, flags: list[Flag]) -> None:
        self.set_command(*self.command_line.without(flags))

    def set_command(self, command: list[str], args: list[str]) -> None:
        for key, words in (("command", command), ("args", args)):
            if words:
                self.trainer[key] = words
            else:
                self.trainer.pop(key, None)

    def replace_in_command(self, pattern: str, replacement: str) -> bool:
        """Returns whether anything has changed."""
        before = [self.trainer.get(key, []) for key in ("command", "args")]
        after = [[re.sub(pattern, replacement, word) for word in words] for words in before]
        self.set_command(*after)
        return after != before

    def note(self, trainer_field: str, message: str) -> None:
        self.source.notices.append(Notice((*self.trainer_path, trainer_field), message))


def read(specs: Section, replica_type: str, trainer_name: str | None = None) -> Replicas | None:
    keys = [key for key in specs.unread if key.lower() == replica_type.lower()]
    if not keys:
        return None
    if len(keys) > 1:
        raise ConversionError(specs.at(keys[1]), f"repeats {keys[0]}")
    source = specs.section(keys[0])
    count = source.integer("replicas", 0, MAX_PODS)
    restart_policy = source.text("restartPolicy")
    if restart_policy and restart_policy not in _RESTART_POLICIES:
        choices = ", ".join(_RESTART_POLICIES)
        raise ConversionError(source.at("restartPolicy"), f"must be one of {choices}, not {quote(restart_policy)}")
    template, trainer_index = read_template(source.required_section("template"), trainer_name)
    source.drop_rest()
    return Replicas(1 if count is None else count, restart_policy, template, trainer_index, source)


def refuse_other_types(specs: Section, known: str) -> None:
    """Other types are refused, because dropping them would lose pods."""
    if specs.unread:
        raise ConversionError(specs.at(min(specs.unread)), f"is not a replica type that can be converted; use {known}")


def read_template(source: Section, trainer_name: str | None) -> tuple[Object, int]:
    pod_metadata = metadata.labels_and_annotations(source.section("metadata"))
    pod = source.required_section("spec")
    source.drop_rest("a pod template has only metadata and spec")
    pod.drop("restartPolicy", "the job's failurePolicy decides on restarts")
    spec = pod_fields.typed(pod.unread, pod.path)
    containers = spec.get("containers")
    if not containers:
        raise ConversionError(pod.at("containers"), "must have a container")
    for index, container in enumerate(containers):
        for key in ("name", "image"):
            if not container.get(key):
                raise ConversionError((*pod.at("containers"), index, key), "is missing")
        # `kubectl get` shows `resources: {}` where none were given.
        containers[index] = {key: value for key, value in container.items() if value not in ({}, [])}

    container_names = [container["name"] for container in containers]
    chosen = pod_metadata.get("annotations", {}).get(names.CONTAINER_ANNOTATION)
    if chosen is not None and chosen not in container_names:
        path = (*source.path, "metadata", "annotations", names.CONTAINER_ANNOTATION)
        raise ConversionError(path, "names no container of the template")
    wanted = chosen or trainer_name
    index = container_names.index(wanted) if wanted in container_names else 0
    if index and not chosen:
        pod_metadata.setdefault("annotations", {})[names.CONTAINER_ANNOTATION] = wanted
        pod.note("containers", f"{wanted} trains but is not the first, so {names.CONTAINER_ANNOTATION} names it")
    elif wanted not in container_names and len(containers) > 1:
        pod.note("containers", f"assumed that the first trains; if not, name it in {names.CONTAINER_ANNOTATION}")
    return {**({"metadata": pod_metadata} if pod_metadata else {}), "spec": spec}, index


def read_bounds(
    source: Section, pods: int, masters: int = 0, keys: tuple[str, str] = ("minReplicas", "maxReplicas")
) -> dict[str, int]:
    """Returns the bounds that are set. Like `pods`, they include the masters, as torchrun's --nnodes does."""
    least, most = (source.integer(key, 1, MAX_PODS) for key in keys)
    if least and most and least > most:
        raise ConversionError(source.at(keys[0]), f"{least} is above {keys[1]}, {most}")
    if least and least > pods:
        raise ConversionError(source.at(keys[0]), f"{least} is above the number of replicas, {pods}")
    if most and most < pods - masters:
        raise ConversionError(source.at(keys[1]), f"{most} is below the number of replicas, {pods}")
    if most and most < pods:
        source.note(keys[1], f"increased from {most} to {pods}, to leave room for the Master")
        most = pods
    return {key: bound for key, bound in {"minReplicas": least, "maxReplicas": most}.items() if bound}
