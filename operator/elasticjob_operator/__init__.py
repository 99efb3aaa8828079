"""The ElasticJob operator."""

import importlib.util
import sys


def main() -> None:
    """pip installs this program for users of the plugin too, who lack its libraries."""
    if not importlib.util.find_spec("kopf"):
        sys.exit("elasticjob-operator: its libraries are missing; install this package as elasticjob[operator]")
    from elasticjob_operator import cli

    cli.main()
