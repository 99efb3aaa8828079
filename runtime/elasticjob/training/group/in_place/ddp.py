"""Lets a DistributedDataParallel outlive its process group. A lost peer raises a flag instead of an error."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from elasticjob.training.group.in_place.swap import SwappableGroup
from elasticjob.training.group.process_group import GroupBroke
from elasticjob.upstream import pytorch


class MovableDdp:
    def __init__(self, ddp: torch.nn.parallel.DistributedDataParallel) -> None:
        self.error: GroupBroke | None = None  # then the gradients are worthless
        self._ddp = ddp
        self._is_hooked = False
        self._pending: dict[torch.futures.Future[torch.Tensor], torch.Tensor] = {}

    def follow(self, group: SwappableGroup) -> None:
        """`group` is the default group."""
        self._group, group.on_abort = group, self._give_up
        ddp, spent = self._ddp, [self._ddp.process_group]  # if its reducer held that last, freeing could deadlock
        if spent[0] is not dist.group.WORLD:
            pytorch.move_ddp_to_default_group(ddp)
            threading.Thread(target=spent.clear, daemon=True).start()  # it may wait for a transfer that never ends
        elif self._is_hooked:
            return
        self.error, self._is_hooked = None, True

        def hook(state: None, bucket: Any) -> Any:
            return self._average(bucket.buffer())

        hook.__annotations__.clear()  # DDP insists on its own types there
        ddp.register_comm_hook(None, hook)
        pytorch.guard_ddp_forward(ddp, self._guarded)

    def _guarded(self, collective: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return None if self.error else self._group.run(torch.no_grad()(lambda: collective(*args, **kwargs)))
            except RuntimeError as error:
                self.error = self.error or GroupBroke(str(error))
                return None

        return call

    def _average(self, gradients: torch.Tensor) -> torch.futures.Future[torch.Tensor]:
        """It overlaps the backward pass, as DDP's own all-reduce does."""
        result: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        self._pending[result] = gradients
        try:
            if self.error or self._group.is_aborted:
                raise GroupBroke(self.error or "the round has ended")
            work: Any = dist.all_reduce(gradients.div_(dist.get_world_size()), async_op=True)
            work.get_future().add_done_callback(lambda future: self._complete(result, future.value))
        except RuntimeError as error:
            self._fail(result, error)
        return result

    def _complete(self, result: torch.futures.Future[torch.Tensor], value: Callable[[], object]) -> None:
        try:
            value()
        except RuntimeError as error:
            self._fail(result, error)
        if (gradients := self._pending.pop(result, None)) is not None:
            result.set_result(gradients)

    def _fail(self, result: torch.futures.Future[torch.Tensor], error: RuntimeError) -> None:
        """It does nothing for a bucket of an earlier round, which may fail long after it was given up."""
        if (gradients := self._pending.pop(result, None)) is not None:
            self.error = self.error or GroupBroke(str(error))
            result.set_result(gradients)

    def _give_up(self) -> None:
        """gloo never ends a transfer that was under way when its socket was shut down."""
        for result in list(self._pending):
            self._fail(result, GroupBroke("the round has ended"))
