"""`run --dry-run`: prints the objects, and needs no cluster."""

import hashlib
import json

import click

from kubectl_elasticjob.manifests import writing
from kubectl_elasticjob.submission.manifest import Request, build


def print_manifest(namespace: str | None, request: Request, files: dict[str, bytes], as_json: bool) -> None:
    objects = list(build(request, files, namespace, hashlib.sha256(repr(files).encode()).hexdigest()[:8]))
    if as_json:
        click.echo(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}, indent=2))
    else:
        click.echo(writing.write(objects), nl=False)
