"""Options of `run` that make no sense together."""

import json
import posixpath
from dataclasses import astuple

import click

from kubectl_elasticjob.submission.manifest import CLAIM_PATH, Request


def check(request: Request, paths: list[str]) -> None:
    if not (request.min_replicas or 1) <= request.replicas <= (request.max_replicas or request.replicas):
        raise click.UsageError("--replicas must lie between --min-replicas and --max-replicas")
    if request.checkpoint_dir and not request.claim:
        raise click.UsageError("--checkpoint-dir needs a --claim")
    if request.checkpoint_dir and not f"{posixpath.normpath(request.checkpoint_dir)}/".startswith(f"{CLAIM_PATH}/"):
        raise click.UsageError(f"--checkpoint-dir must be under {CLAIM_PATH}, where the claim is mounted")
    if not request.image.strip():
        raise click.UsageError("--image is empty")
    try:
        json.dumps([astuple(request), paths], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise click.UsageError("arguments, variables and the names of files must be UTF-8") from None
