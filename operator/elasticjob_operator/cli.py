"""`elasticjob-operator`"""

import argparse
import asyncio
import logging
import os
import secrets
import sys

from elasticjob import __version__
from elasticjob_operator.controller import kube, operator
from elasticjob_operator.resources.common import Config

KEY_VARIABLE = "ELASTICJOB_KEY"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="elasticjob-operator",
        description=f"Runs the ElasticJob operator. ${KEY_VARIABLE} holds the secret that jobs' tokens are made from.",
    )
    add = parser.add_argument
    add("--version", action="version", version=__version__)
    add("--watch-namespace", action="append", default=[], metavar="NAME", help="repeat for more; default: all")
    add("--own-namespace", default="elasticjob-system", metavar="NAME", help="where the operator's pod runs")
    add("--network-policy", action=argparse.BooleanOptionalAction, default=True, help="fence in each coordinator")
    add("--node-cidr", action="append", default=[], metavar="CIDR", help="where hostNetwork workers call from")
    add("--torchelastic", action="store_true", help="also run the jobs of elastic.pytorch.org/v1alpha1")
    add("--health-port", type=int, metavar="PORT", help="serve /healthz")
    add("--log-level", default="info", choices=["debug", "info", "warning", "error"])
    add("--create-key", metavar="SECRET", help="only create this Secret with a random key, unless it exists")
    return parser


async def _run(args: argparse.Namespace) -> None:
    api = await kube.connect()
    try:
        if args.create_key:
            metadata = {"name": args.create_key, "namespace": args.own_namespace}
            key = {"key": secrets.token_hex(32)}
            await api.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": key})
        else:
            config = Config(os.environ[KEY_VARIABLE], args.own_namespace, args.network_policy, tuple(args.node_cidr))
            await operator.run(api, config, args.watch_namespace, args.health_port, args.torchelastic)
    finally:
        await api.close()


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    if not args.create_key and not os.environ.get(KEY_VARIABLE):
        parser.error(f"set {KEY_VARIABLE} to a long random string, the same at every start")
    logging.basicConfig(level=args.log_level.upper(), format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("aiohttp.access").setLevel(logging.WARNING)
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)  # a line for every event on every pod
    try:
        asyncio.run(_run(args))
    except (operator.MissingCrd, kube.ApiError, OSError) as error:
        sys.exit(f"elasticjob-operator: {error}")
