"""How a command ends, other than well."""

import click

from elasticjob.text import printable

JOB_FAILED = 3
INTERRUPTED = 130


class PluginError(click.ClickException):
    """One line on standard error, and exit code 1."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(printable(message).split()))

    def show(self, file: object = None) -> None:
        click.echo(f"error: {self.message}", err=True)


def warn(message: str) -> None:
    click.echo(f"warning: {' '.join(printable(message).split())}", err=True)
