"""Moves a process that resizes in place from one round's process group to the next."""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from elasticjob.probe import rank_reads
from elasticjob.protocol.messages import Failure, TrainerOrders
from elasticjob.protocol.reasons import Reason
from elasticjob.protocol.settings import variable
from elasticjob.protocol.text import last_lines
from elasticjob.training import gpu
from elasticjob.training.agent_link import AgentLink
from elasticjob.training.groups.process_group import GroupBroke
from elasticjob.training.groups.swap import SwappableGroup
from elasticjob.training.groups.swap_nccl import SwappableNcclGroup
from elasticjob.upstream import pytorch

_NEW_ROUND = {"stepped": False, "paused": False, "failure": None, "handed_over": False, "fallback": ""}
_ON_A_GPU = "the model is not on the CPU"  # swapping groups has never been run on GPUs
_UNTESTED = (
    "Resizing in place has never been tested on a GPU. Remove resize.strategy to restart warm instead, which also "
    "keeps every step"
)


def wants_in_place(link: AgentLink) -> bool:
    return link.is_managed and os.environ.get(variable("strategy")) in ("InPlace", "Auto")


def _is_on_cpu(device: torch.device) -> bool:
    return device.type == "cpu" and not gpu.is_gpu(device)


def why_steps_must_restart(link: AgentLink, device: torch.device) -> str:
    """Why a loop over `run.steps` cannot resize in place."""
    if dist.is_initialized():
        return "the script makes its own process group, and does not use run.track"
    if os.environ.get(variable("strategy")) == "Auto":
        if _is_on_cpu(device) and rank_reads.names:
            why = f"The script reads {rank_reads.names[0]} before its loop, so it restarts at each resize"
            fix = "To resize in place, use run.rank and run.world_size inside the loop"
            link.warn(Reason.NOT_IN_PLACE, f"{why}. {fix}")
        return _why_rank_is_fixed() if _is_on_cpu(device) else _ON_A_GPU
    if _is_on_cpu(device):
        return ""
    if gpu.is_gpu(device) and pytorch.can_abort_nccl():
        link.warn(Reason.IN_PLACE_ON_GPU, _UNTESTED)
        return ""
    link.warn(Reason.NOT_IN_PLACE, "InPlace needs a model on the CPU, or on CUDA with torch 2.6 or later")
    return _ON_A_GPU


def why_ddp_must_restart(link: AgentLink, ddp: object, device: torch.device) -> str:
    """Why a script with a process group of its own cannot resize in place."""
    if ddp is None:
        return "the model is not wrapped in DistributedDataParallel"
    if not _is_on_cpu(device) or dist.get_backend() != "gloo":
        if os.environ.get(variable("strategy")) == "InPlace":
            link.warn(Reason.NOT_IN_PLACE, "With run.track, InPlace needs gloo and a model on the CPU")
        return _ON_A_GPU
    if pytorch.count_groups() > 1:
        return "the script has more than one process group"
    if not rank_reads.is_watching():
        return "the script imports elasticjob only after it has made its process group"
    return _why_rank_is_fixed() or pytorch.why_ddp_is_fixed(ddp)


def _why_rank_is_fixed() -> str:
    return f"the script uses {rank_reads.names[0]} before its loop" if rank_reads.names else ""


class Membership:
    def __init__(self, link: AgentLink, device: torch.device) -> None:
        self._link, self._device = link, device
        self._group: SwappableGroup | None = None
        link.on_orders = self._abort_if_ended
        atexit.register(pytorch.destroy_default_group)

    def adopt_default_group(self) -> SwappableGroup:
        assert self._link.orders.assignment is not None
        group = SwappableGroup(self._link.orders.assignment)
        group.adopt()
        self._group = group
        self._link.report(round=group.round)
        self._abort_if_ended(self._link.orders)
        return group

    def _abort_if_ended(self, orders: TrainerOrders) -> None:
        group = self._group
        if group and orders.ended >= group.round:
            group.abort()

    def report_break(self, error: GroupBroke) -> None:
        """Also closes our connections, so that ranks which were not waiting for the lost one see the break."""
        assert self._group is not None
        if self._link.orders.ended < self._group.round:
            message = f"The process group broke: {last_lines(str(error), 1000)}"
            failure = Failure(self._group.rank, 0, message, time.monotonic(), reason=Reason.SWAP_FAILED)
            self._link.report(failure=failure)
        self._group.abort()

    def next_group(self, save: Callable[[], None]) -> SwappableGroup:
        """Waits for the next assignment, and connects. It calls `save` if the agent asks for that meanwhile."""
        link = self._link
        if self._group:
            last = self._group.round
            link.wait_for(lambda: link.orders.ended >= last)  # a peer may still be reading its last collective
            self._group.leave()
        pytorch.destroy_default_group()  # the world of one in which the script has set itself up
        while True:
            orders = link.orders
            if orders.assignment and orders.assignment.round > orders.ended:
                break
            if orders.save:
                save()
            link.report(in_place=True, waiting_after=orders.ended)
            link.wait_for(lambda seen=orders: link.orders is not seen)  # type: ignore[misc]
        assignment, device = orders.assignment, self._device
        self._group = group = (
            SwappableNcclGroup(assignment, device) if gpu.is_gpu(device) else SwappableGroup(assignment)
        )
        link.report(in_place=True, waiting_after=None, round=group.round, **_NEW_ROUND)
        self._abort_if_ended(link.orders)
        group.connect(link)
        return group
