"""The plugin's commands. Each imports what it needs as it runs, so that none pays for another's libraries."""

import sys
from typing import BinaryIO

import click

from elasticjob import __version__
from elasticjob.text import printable

PROGRAM = "kubectl elasticjob"


class _Plugin(click.Group):
    def make_context(
        self, info_name: str | None, args: list[str], parent: click.Context | None = None, **extra: object
    ) -> click.Context:
        return super().make_context(PROGRAM, args, parent, **extra)


@click.group(cls=_Plugin, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name=PROGRAM)
def main() -> None:
    """Work with elastic PyTorch jobs."""


@main.command(short_help="Turn a PyTorchJob or a TorchElastic job into an ElasticJob.")
@click.argument("file", type=click.File("rb"))
def convert(file: BinaryIO) -> None:
    """Turn the PyTorchJobs and TorchElastic jobs in FILE into ElasticJobs. FILE is YAML or JSON, or - for standard
    input. No cluster is needed.

    The result goes to standard output, with the file's other objects. What was changed, assumed or dropped goes to
    standard error.

    \b
    Example:
      kubectl elasticjob convert job.yaml | kubectl apply -f -
    """
    from kubectl_elasticjob.converting import convert_file
    from kubectl_elasticjob.manifests.places import ManifestError

    name = getattr(file, "name", "<stdin>")
    try:
        converted = convert_file(file)
    except ManifestError as error:
        click.echo(printable(f"{name}:{error.place}: error: {error}"), err=True)
        sys.exit(1)
    for place, notice in converted.notices:
        click.echo(printable(f"{name}:{place}: {notice}"), err=True)
    click.echo(converted.output, nl=False)
