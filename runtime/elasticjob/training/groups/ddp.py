"""Lets a DistributedDataParallel outlive its process group. A lost peer raises a flag instead of an error."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from elasticjob.training.groups.process_group import GroupBroke
from elasticjob.upstream import pytorch


class MovableDdp:
    def __init__(self, ddp: torch.nn.parallel.DistributedDataParallel) -> None:
        self.error: GroupBroke | None = None  # then the gradients are worthless
        self._ddp = ddp
        self._is_hooked = False

    def follow_default_group(self) -> None:
        ddp, last_group = self._ddp, self._ddp.process_group  # if its reducer held that last, freeing could deadlock
        if last_group is not dist.group.WORLD:
            pytorch.move_ddp_to_default_group(ddp)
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
                return None if self.error else collective(*args, **kwargs)
            except RuntimeError as error:
                self.error = self.error or GroupBroke(str(error))
                return None

        return call

    def _average(self, gradients: torch.Tensor) -> torch.futures.Future[torch.Tensor]:
        """It overlaps the backward pass, as DDP's own all-reduce does."""

        def finish(future: torch.futures.Future[Any]) -> torch.Tensor:
            self._guarded(future.value)()
            return gradients

        if work := self._guarded(dist.all_reduce)(gradients.div_(dist.get_world_size()), async_op=True):
            reduced: torch.futures.Future[torch.Tensor] = work.get_future().then(finish)
            return reduced
        unchanged: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        unchanged.set_result(gradients)
        return unchanged
