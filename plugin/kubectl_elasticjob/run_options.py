"""The arguments of `run` and `check`."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click import option

from elasticjob_api import names
from kubectl_elasticjob.options import Command, follow_option, only_once
from kubectl_elasticjob.submission.placement import Toleration

_COUNT = click.IntRange(1, 10_000)
_STRATEGY = click.Choice(["Auto", "Restart", "WarmRestart", "InPlace"])
_PATH = click.Path(exists=True, path_type=Path)
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_TAINT = "KEY[=VALUE][:EFFECT]"
_WORD = "[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_DOMAIN = "[a-z0-9](?:[-a-z0-9.]{0,251}[a-z0-9])?"
_KEY = f"(?:{_DOMAIN}/)?{_WORD}"
_NUMBER = r"([0-9]+\.?[0-9]*|\.[0-9]+)"
_LEAST_MEMORY = 16e6  # Python itself needs about that much
_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")


def _matching(pattern: str, expected: str) -> Callable[[object, object, str | None], str | None]:
    def check(context: object, parameter: object, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(pattern, value):
            raise click.BadParameter(f"{value!r} is not {expected}")
        return value

    return check


_name = _matching(
    f"[a-z]([-a-z0-9]{{0,{names.MAX_NAME_LENGTH - 2}}}[a-z0-9])?",
    f"a valid name; use at most {names.MAX_NAME_LENGTH} characters from a-z, 0-9 and -, and begin with a letter",
)
_object_name = _matching(_DOMAIN, "a valid name; use a-z, 0-9, - and .")
_cpus = _matching(f"{_NUMBER}m?", "a number of CPUs, such as 4 or 500m")
_process_count = _matching("auto|gpu|cpu|[1-9][0-9]{0,3}", "a number from 1 to 9999, auto, gpu or cpu")


def _memory(context: object, parameter: object, value: str | None) -> str | None:
    if value is None:
        return None
    if not (match := re.fullmatch(f"{_NUMBER}([KMGTPE]i|[mkMGTPE]|)", value)):
        raise click.BadParameter(f"{value!r} is not an amount of memory, such as 512Mi or 16Gi")
    if match[2] == "m":
        raise click.BadParameter(f"in Kubernetes, m is a thousandth of a byte; write {match[1]}Mi")
    if float(match[1]) * 1000 ** " KMGTPE".index(match[2][:1].upper()) < _LEAST_MEMORY:
        raise click.BadParameter(f"{value} is too little for Python; write the unit Mi or Gi, as in 512Mi or 16Gi")
    return value


def _processes(context: object, parameter: object, value: str | None) -> int | str | None:
    count = _process_count(context, parameter, value)
    return int(count) if count and count.isdecimal() else count


def _variables(context: object, parameter: object, entries: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    variables = []
    for name, equals, value in (entry.partition("=") for entry in entries):
        if not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII):
            raise click.BadParameter(f"{name!r} is not a valid name for a variable")
        if not equals and name not in os.environ:
            raise click.BadParameter(f"{name} is not set in your shell; write {name}=VALUE")
        variables.append((name, value if equals else os.environ[name]))
    return tuple(variables)


def _node_labels(context: object, parameter: object, entries: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    labels: dict[str, str] = {}
    for entry in (part.strip() for given in entries for part in given.split(",")):
        if not (match := re.fullmatch(f"({_KEY})=({_WORD}|)", entry)):
            raise click.BadParameter(f"{entry!r} is not a label; write KEY=VALUE, such as pool=a100")
        if labels.setdefault(match[1], match[2]) != match[2]:
            raise click.BadParameter(f"{match[1]} has two values, but a node's label has only one")
    return tuple(labels.items())


def _tolerations(context: object, parameter: object, entries: tuple[str, ...]) -> tuple[Toleration, ...]:
    tolerations = []
    for entry in entries:
        if not (match := re.fullmatch(f"({_KEY})(?:=({_WORD}|))?(?::({'|'.join(_EFFECTS)}))?", entry)):
            raise click.BadParameter(f"{entry!r} is not {_TAINT}; the effects are {', '.join(_EFFECTS)}")
        tolerations.append(Toleration(*match.groups()))
    return tuple(tolerations)


def _repeated(*flags: str, help: str, **settings: Any) -> Any:
    return option(*flags, multiple=True, help=f"{help} Can be repeated.", **settings)


_CLAIM = only_once(_object_name)
_POD_OPTIONS = [
    option("--image", required=True, help="An image with sh, python and torch."),
    option("--gpus", type=click.IntRange(0), metavar="N", help="NVIDIA GPUs per pod."),
    option("--cpu", metavar="QUANTITY", callback=_cpus, help="Each pod's CPU request and limit."),
    option("--memory", metavar="QUANTITY", callback=_memory, help="Each pod's memory request and limit."),
    _repeated("--node-selector", metavar="KEY=VALUE", callback=_node_labels, help="A label that nodes must have."),
    _repeated("--toleration", "tolerations", metavar=_TAINT, callback=_tolerations, help="A taint that pods tolerate."),
    option("--priority-class", metavar="NAME", callback=_object_name, help="The pods' PriorityClass."),
    option("--queue", metavar="NAME", callback=_object_name, help="The Kueue LocalQueue that admits the workers."),
    _repeated("-e", "--env", metavar="NAME[=VALUE]", callback=_variables, help="A variable, kept in a Secret."),
]
_RUN_PARAMETERS = [
    click.argument("script", type=click.Path(exists=True, dir_okay=False, path_type=Path)),
    click.argument("arguments", nargs=-1, metavar="[-- ARGS...]"),
    *_POD_OPTIONS,
    option("--name", callback=_name, help="The job's name. Default: the script's name."),
    option("--replicas", type=_COUNT, metavar="N", help="The number of pods. Default: --min-replicas, or else 1."),
    option("--min-replicas", type=_COUNT, metavar="N", help="The fewest pods that can train. Default: all."),
    option("--max-replicas", type=_COUNT, metavar="N", help="The most pods that the job can be scaled to."),
    option("--nproc-per-node", metavar="N", callback=_processes, help="Processes per pod. Default: --gpus, or else 1."),
    option("--strategy", type=_STRATEGY, help="How the job resizes. Default: Auto."),
    _repeated("--env-from-secret", metavar="SECRET", help="A Secret whose keys become environment variables."),
    option("--claim", metavar="NAME", **_CLAIM, help="A claim that all pods can write, mounted at /checkpoints."),
    option("--checkpoint-dir", metavar="PATH", help="The job's folder on the claim. Default: /checkpoints/NAME."),
    option("--resume", is_flag=True, help="Go on from the earlier work in that folder."),
    option("--fresh", is_flag=True, help="Set the earlier work in that folder aside, and start from nothing."),
    _repeated("--file", "extras", type=_PATH, help="A file or folder to send with SCRIPT."),
    option(
        "--project",
        metavar="DIR",
        type=_FOLDER,
        **only_once(),
        help="Send SCRIPT's git project, without its ignored files and credentials.",
    ),
    option("--replace", is_flag=True, help="Replace the job that has this name, if any. Its checkpoints are kept."),
    option("--skip-checks", is_flag=True, help="Do not look for syntax errors, or for modules that are not sent."),
    follow_option,
    option("--dry-run", is_flag=True, help="Only print the manifest. No cluster is needed."),
]
_CHECK_OPTIONS = [
    *_POD_OPTIONS,
    option("--replicas", type=click.IntRange(2, 64), default=2, metavar="N", help="The number of pods. Default: 2."),
    option("--claim", metavar="NAME", **_CLAIM, help="A PersistentVolumeClaim that the pods must share."),
    option("--timeout", type=click.IntRange(1, 86_400), default=600, metavar="SECONDS", help="Default: 600."),
    option("--keep", is_flag=True, help="Do not delete the job, so that you can read its logs."),
]


def _with(parameters: list[Any], command: Command) -> Command:
    for parameter in reversed(parameters):
        command = parameter(command)
    return command


def run_options(command: Command) -> Command:
    return _with(_RUN_PARAMETERS, command)


def check_options(command: Command) -> Command:
    return _with(_CHECK_OPTIONS, command)
