"""Writes the files that follow from the source. A unit test fails when they are out of date."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import yaml

from elasticjob import __version__
from elasticjob.protocol.reasons import Reason, Topic
from elasticjob_api import Object, crd

ROOT = Path(__file__).parent.parent
NOTICE = "Made by `make generate` from operator/elasticjob_api. Do not edit."
PLACEHOLDERS = {"job": "NAME", "namespace": "", "pod": "POD", "pod_name": "POD"}
# Advice is plain text, since terminals show it too. This finds its commands, fields and variables.
CODE = re.compile(
    r'kubectl .*?(?= with |, |$)|PYTHONPATH\S*\b|command: \[.*\]|\w+=int\(.*?\)|strategy=\S+"|\S+/share-gpus: "true"'
    r"|\b(?:launcher|slurmEnv|nprocPerNode): \w+|--[a-z-]+|/dev/shm|\b[a-z]+(?:[A-Z.]\w+)+(?:\(\))?|\b[A-Z]+_[A-Z_*=1]+"
)
# The field reference only names the parts of these: they are Kubernetes' own, or their names say enough.
FOLDED = {
    *("template.metadata", "template.spec.containers[].resources", "groups[].template"),
    *("rendezvous.coordinator.resources", "rendezvous.members", "rendezvous.waiting"),
    *("warnings", "lastCheckpoint", "conditions"),
}
INTRODUCTIONS = {
    Topic.FAULT: "`status.lastFailure` names the rank that failed first. The other ranks then get connection errors,\n"
    "which you can ignore.",
    Topic.GAVE_UP: "To run a failed job again from its checkpoints, use `kubectl elasticjob retry NAME`.",
    Topic.WAIT: "The `Degraded` condition shows the first problem. `status.rendezvous.waiting` has one entry for\n"
    "each pod that is not training.",
    Topic.CLOSED: "`status.rendezvous.lastClosed` names the pod that closed it. Other pods may then exit with a\n"
    "`RendezvousClosedError`. ElasticJob replaces them, and does not count that as a restart.",
}


def _type_of(field: Object) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if field.get("type") == "array":
        return f"list of {_type_of(field['items'])}"
    if field.get("type") == "integer" and field.get("maximum", 2**31 - 1) < 2**31 - 1:
        return f"{field['minimum']} to {field['maximum']}"
    return "time" if field.get("format") == "date-time" else field.get("type", "integer or string")


def _rows(node: Object, prefix: str, with_defaults: bool) -> Iterator[str]:
    for name, field in node.get("properties", {}).items():
        default = field.get("default", {})
        shown = "required" if name in node.get("required", []) else "" if default == {} else f"`{default}`"
        cells = [f"`{prefix}{name}`", _type_of(field), *[shown.replace("False", "false")] * with_defaults]
        inner, separator = (field["items"], "[].") if "items" in field else (field, ".")
        row = f"| {' | '.join(cells)} | {field['description']}"
        if prefix + name in FOLDED:
            *first, last = (f"`{part}`" for part in inner["properties"])
            yield f"{row} Its fields are {', '.join(first)} and {last}. |"
            continue
        yield f"{row} |"
        if name not in ("ledger", "env"):
            yield from _rows(inner, prefix + name + separator, with_defaults)


def reference() -> str:
    parts = crd.schema()["properties"]
    lines = [
        f"<!-- {NOTICE} -->",
        "# Field reference",
        "",
        "`apiVersion: elasticjob.dev/v1alpha1`, `kind: ElasticJob`, short name `ejob`.",
        "`kubectl explain ejob.spec` shows the same text, and also describes the parts that are only named here.",
        f"A name has at most {crd.names.MAX_NAME_LENGTH} characters, starts with a letter and holds no dots.",
        "Fields can be edited while the job runs, unless they say otherwise.",
        "",
        "## spec",
        "",
        "| Field | Type | Default | Meaning |",
        "| --- | --- | --- | --- |",
        *_rows(parts["spec"], "", with_defaults=True),
        "",
        "## status",
        "",
        "| Field | Type | Meaning |",
        "| --- | --- | --- |",
        *_rows(parts["status"], "", with_defaults=False),
    ]
    return "\n".join(lines) + "\n"


def _section(reason: Reason) -> Iterator[str]:
    entry = reason.entry
    yield f"### {reason}"
    yield textwrap.fill(entry.meaning, 120, break_on_hyphens=False)
    if steps := [step.format(**PLACEHOLDERS) for step in (entry.advice, entry.more) if step]:
        yield "\n".join("- " + CODE.sub(r"`\g<0>`", step) for step in steps)


def troubleshooting() -> str:
    parts = [
        "<!-- Made by `make generate` from runtime/elasticjob/protocol/reasons.py. Do not edit. -->",
        "# Troubleshooting",
        "Start with `kubectl elasticjob explain NAME` or `kubectl describe ejob NAME`. Both show a reason, which is\n"
        "one word such as `OutOfMemory`. Search this page for that word.",
    ]
    for topic in Topic:
        parts += [f"## {topic.value}", *filter(None, [INTRODUCTIONS.get(topic)])]
        parts += [part for reason in Reason if reason.entry.topic is topic for part in _section(reason)]
    return "\n\n".join(parts) + "\n"


def generated_files() -> dict[Path, str]:
    definition = f"# {NOTICE}\n" + yaml.safe_dump(crd.definition(), sort_keys=False, width=120)
    chart = ROOT / "charts/elasticjob/Chart.yaml"
    return {
        chart: re.sub(r"(?m)^(version|appVersion): .*", rf"\1: {__version__}", chart.read_text()),
        ROOT / "crds/elasticjobs.yaml": definition,
        ROOT / "charts/elasticjob/files/crd.yaml": definition,
        ROOT / "docs/reference/fields.md": reference(),
        ROOT / "docs/troubleshooting.md": troubleshooting(),
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
