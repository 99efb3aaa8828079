"""A process group for one round, with NCCL beside gloo. It has been run only on the tests' model of NCCL.

NCCL's own error handling is off, because it would end the process. So a failed collective hangs until we abort it.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from elasticjob.protocol.messages import Assignment
from elasticjob.training import gpu
from elasticjob.training.group.in_place.swap import SwappableGroup
from elasticjob.training.group.process_group import NCCL_FAILED
from elasticjob.upstream import pytorch

DEADLINE_SECONDS = 600.0  # torch's default for NCCL
_ABORT_SECONDS = 5.0
_WATCH_SECONDS = 0.2
_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "NCCL_ASYNC_ERROR_HANDLING": "0",
    # After an error, the watchdog would sleep for a minute, and the group could not be freed meanwhile.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}


def _try_to(abort: Callable[[], None]) -> None:
    """An abort may raise or hang. If the main thread then stays stuck, the agent takes its state and restarts it."""

    def work() -> None:
        try:
            abort()
        except Exception as error:
            sys.stderr.write(f"elasticjob: NCCL could not be aborted: {error}\n")

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(_ABORT_SECONDS)


class SwappableNcclGroup(SwappableGroup):
    def __init__(self, assignment: Assignment, device: torch.device) -> None:
        super().__init__(assignment)
        self._gpu = self._device = device
        self._deadline = math.inf
        os.environ.update(_SETTINGS)

    def connect(self) -> None:
        super().connect()
        if self.world_size > 1:
            nccl = dist.group.WORLD
            threading.Thread(target=self._watch, daemon=True).start()
            with self.with_deadline():
                self._unless_aborted(lambda: self._connect_nccl(nccl))

    def _connect_nccl(self, nccl: dist.ProcessGroup | None) -> None:
        """NCCL connects in its first collective, and no abort ends that."""
        assert nccl is not None
        with gpu.other_stream(self._device):
            ranks = torch.ones(1, device=self._device)
            work = nccl.allreduce([ranks])
            if self.is_aborted:  # before there was anything to abort
                pytorch.abort_collectives([nccl])
            work.wait()
            if ranks.item() != self.world_size:
                raise RuntimeError(f"NCCL's first all-reduce counted {ranks.item():g} of {self.world_size} ranks")

    @contextlib.contextmanager
    def with_deadline(self) -> Iterator[None]:
        self._deadline = time.monotonic() + DEADLINE_SECONDS
        try:
            yield
        finally:
            self._deadline = math.inf

    def _watch(self) -> None:
        """A link between two pods can fail while both stay in the round."""
        while not self.is_aborted:
            if pytorch.has_nccl_error():
                self.abort(NCCL_FAILED)
            elif time.monotonic() > self._deadline:
                self.abort(f"a collective on the GPU did not end within {DEADLINE_SECONDS:g} s")
            else:
                time.sleep(_WATCH_SECONDS)

    def _cut(self) -> None:
        """NCCL goes first, because its threads use the store's connection. The group keeps its ranks until `leave`."""
        if dist.is_initialized():
            _try_to(pytorch.abort_collectives)
        super()._cut()

    def leave(self) -> None:
        self.abort()
        pytorch.abort_nccl()  # destroying the group would wait for its collectives
        super().leave()
