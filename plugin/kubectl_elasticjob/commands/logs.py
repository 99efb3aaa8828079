"""`logs`: every rank's lines, each with its pod and rank."""

import json
import os
import sys
from dataclasses import dataclass

import click

from elasticjob_api import names
from kubectl_elasticjob.cluster.api import Api
from kubectl_elasticjob.cluster.job_watch import JobWatch
from kubectl_elasticjob.cluster.jobs import get_job, list_pods
from kubectl_elasticjob.errors import PluginError, warn
from kubectl_elasticjob.logs.lines import Line
from kubectl_elasticjob.logs.merging import LogFilter, MergedLog
from kubectl_elasticjob.views import formatting
from kubectl_elasticjob.views.snapshot import Snapshot

_LINES_AT_ONCE = 10_000
_COLOURS = ("cyan", "green", "magenta", "yellow", "blue", "bright_cyan", "bright_green", "bright_magenta")


@dataclass(frozen=True)
class Format:
    as_json: bool = False
    timestamps: bool = False


def logs(api: Api, name: str, wanted: LogFilter, form: Format, follow: bool, most_pods: int) -> Snapshot:
    """Returns the job as it was last seen."""
    job = get_job(api, name)
    job_watch = JobWatch(api, job) if follow else None
    snapshot = job_watch.snapshot() if job_watch else Snapshot(job, list_pods(api, job))
    if wanted.pod:
        wanted = LogFilter(_find_pod(snapshot, wanted.pod), wanted.rank, wanted.tail)
    warnings: list[str] = []
    merged = MergedLog(api, snapshot, wanted, warnings.append)
    lines = (merged.history if wanted.with_history else merged.backlog)(most_pods if follow else None)
    for start in range(0, len(lines), _LINES_AT_ONCE):
        _print(lines[start : start + _LINES_AT_ONCE], name, form)
    for warning in warnings:  # after the lines, where they are seen
        warn(warning)
    if job_watch:
        for lines in merged.follow(job_watch, most_pods):
            _print(lines, name, form)
    elif not lines and wanted.tail != 0:
        _say_why_not(snapshot, wanted)
    return merged.snapshot


def _find_pod(snapshot: Snapshot, given: str) -> str:
    index = names.index_of(given)
    roles = snapshot.job.spec.roles
    former = [names.pod(snapshot.name, role, index) for role in roles] if index in snapshot.started_workers else []
    for name in (given.removeprefix("pod/"), f"{snapshot.name}-{given}"):
        if name in snapshot.pods_by_name or name in former:
            return name
    raise PluginError(f'ElasticJob "{snapshot.name}" has no pod "{given}"')


def _say_why_not(snapshot: Snapshot, wanted: LogFilter) -> None:
    if not (snapshot.started_workers or any(pod.started for pod in snapshot.workers.values())):
        warn(f"no worker has a log; see: kubectl elasticjob explain {snapshot.name} -n {snapshot.namespace}")
    elif wanted.rank is not None:
        world = snapshot.status.rendezvous.world_size
        raise PluginError(f"no pod's log has a line of rank {wanted.rank}; the world size is {world}")


def _print(lines: list[Line], job: str, form: Format) -> None:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    if lines:
        click.echo("\n".join(_as_json(line) if form.as_json else _as_text(line, job, form, coloured) for line in lines))


def _as_json(line: Line) -> str:
    return json.dumps({"time": _stamp(line), "pod": line.pod, "ranks": line.span, "text": line.text})


def _as_text(line: Line, job: str, form: Format, coloured: bool) -> str:
    pod = line.pod.removeprefix(f"{job}-")
    label = f"[{pod} {formatting.ranks(line.span)}]" if line.ranks else f"[{pod}]"
    if coloured:
        label = click.style(label, _COLOURS[(line.ranks[0] if line.ranks else names.index_of(pod)) % len(_COLOURS)])
    return f"{_stamp(line)} {label} {line.text}" if form.timestamps else f"{label} {line.text}"


def _stamp(line: Line) -> str:
    return line.time.isoformat(timespec="microseconds").replace("+00:00", "Z")
