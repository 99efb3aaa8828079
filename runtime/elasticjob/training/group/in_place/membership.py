"""Moves a process that resizes in place from one round's process group to the next."""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from elasticjob.probe import rank_reads
from elasticjob.protocol import channel
from elasticjob.protocol.messages import Failure, TrainerOrders
from elasticjob.protocol.reasons import Reason
from elasticjob.protocol.settings import variable
from elasticjob.protocol.text import last_lines
from elasticjob.training import gpu
from elasticjob.training.agent_link import AgentLink
from elasticjob.training.group.in_place.ddp import MovableDdp
from elasticjob.training.group.in_place.swap import SwappableGroup
from elasticjob.training.group.in_place.swap_nccl import SwappableNcclGroup
from elasticjob.training.group.process_group import GroupBroke, ProcessGroup, default_group
from elasticjob.training.state.objects import Objects
from elasticjob.upstream import pytorch

_ON_A_GPU = "the model is not on the CPU"  # swapping groups has never been run on GPUs
_UNTESTED = (
    "Resizing in place has never been tested on a GPU. Remove resize.strategy to restart warm instead, which also "
    "keeps every step"
)


def first_group(
    link: AgentLink, kind: str, objects: Objects, device: torch.device
) -> tuple[Membership | None, ProcessGroup | None]:
    """How a training enters its first round. Without a group, it has to wait for the membership's next one."""
    may_move = link.is_managed and os.environ.get(variable("strategy")) in ("InPlace", "Auto")
    is_joining = os.environ.pop(channel.JOINS_IN_PLACE_VARIABLE, None) and kind == "ddp"
    if is_joining or not may_move:
        why = ""
    elif kind and (why := pytorch.why_groups_cannot_be_swapped(objects.ddp)):
        link.warn(Reason.UNSUPPORTED_LIBRARY, f"Resizing in place is off, because {why}")
    elif kind == "ddp":
        why = _agree_to_restart(_why_ddp_must_restart(link, objects, device), device)
    else:
        why = _why_sum_must_restart(link, device) if kind else "a framework's Trainer cannot resize in place"
    rank_reads.stop()
    link.report(why_restart=why)
    if why or not (may_move or is_joining):
        link.report(round=link.round)
        group = default_group(device)
        if gpu.is_gpu(device) and (unknown := pytorch.why_nccl_is_unchecked()):
            link.warn(Reason.UNSUPPORTED_LIBRARY, f"{unknown}, so it confirms each step with one more collective")
        return None, group
    membership = Membership(link, device, objects.ddp if kind == "ddp" else None)
    return membership, membership.adopt_default_group() if kind == "ddp" and not is_joining else None


def _agree_to_restart(why: str, device: torch.device) -> str:
    if dist.is_initialized() and dist.get_backend() == "gloo" and default_group(device).is_true_on_any(why):
        return why or "the script cannot resize in place on another rank"
    return why


def _is_on_cpu(device: torch.device) -> bool:
    return device.type == "cpu" and not gpu.is_gpu(device)


def _why_sum_must_restart(link: AgentLink, device: torch.device) -> str:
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


def _why_ddp_must_restart(link: AgentLink, objects: Objects, device: torch.device) -> str:
    if objects.ddp is None:
        return "the model is not wrapped in DistributedDataParallel"
    if dist.get_backend() == pytorch.READY_BACKEND:
        return "only the script's first training can resize in place"
    if not _is_on_cpu(device) or dist.get_backend() != "gloo":
        if os.environ.get(variable("strategy")) == "InPlace":
            link.warn(Reason.NOT_IN_PLACE, "With run.track, InPlace needs gloo and a model on the CPU")
        return _ON_A_GPU
    if pytorch.count_groups() > 1:
        return "the script has more than one process group"
    if not rank_reads.is_watching():
        return "the script imports elasticjob only after it has made its process group"
    others = [name for name in (*objects.modules, *objects.optimizers) if name]
    why_irreversible = f"extra[{others[0]!r}] is a module or an optimizer" if others else ""
    return _why_rank_is_fixed() or pytorch.why_ddp_is_fixed(objects.ddp) or why_irreversible


def _why_rank_is_fixed() -> str:
    return f"the script uses {rank_reads.names[0]} before its loop" if rank_reads.names else ""


class Membership:
    def __init__(self, link: AgentLink, device: torch.device, ddp: DistributedDataParallel | None) -> None:
        self._link, self._device, self._ddp = link, device, MovableDdp(ddp) if ddp else None
        self._group: SwappableGroup | None = None
        link.on_orders = self._abort_if_ended
        atexit.register(pytorch.destroy_default_group)

    @property
    def gradient_error(self) -> GroupBroke | None:
        return self._ddp.error if self._ddp else None

    def follow(self) -> None:
        """Call it once the ranks of a new group hold the same state."""
        if self._ddp and self._group:
            self._ddp.follow(self._group)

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
        link.enter_round_in_place(group.round)
        self._abort_if_ended(link.orders)
        group.connect()
        return group
