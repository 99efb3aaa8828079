"""Lets a test give orders for two moments that lie inside the library, by watching what it asks of Python and torch."""

import faulthandler
import os
import signal
import sys

import torch.distributed as dist
from control import FOLDER, POD, log, obey

STACK_SIGNAL = signal.SIGRTMIN + 5


def _offer_saves():
    """The moment "save": a checkpoint's state is written, but not its manifest."""

    def watch(event, arguments):
        if event == "open" and arguments[2] & os.O_WRONLY and str(arguments[0]).endswith("/manifest.json"):
            obey("save", {})

    sys.addaudithook(watch)


def _offer_transfers(group_class, least_bytes):
    """The moment "transfer": this rank is about to receive a large message."""
    real = group_class.recv

    def recv(group, tensors, *arguments, **options):
        if tensors[0].nbytes >= least_bytes:
            obey("transfer", {})
        return real(group, tensors, *arguments, **options)

    group_class.recv = recv


def offer(least_bytes):
    """From then on, STACK_SIGNAL also makes this process write the stacks of its threads."""
    _offer_saves()
    for group_class in (dist.ProcessGroup, dist.ProcessGroupGloo):
        _offer_transfers(group_class, least_bytes)
    faulthandler.register(STACK_SIGNAL, (FOLDER / f"{POD}.stacks").open("a"))
    log("gives_stacks", pid=os.getpid(), signal=STACK_SIGNAL)
