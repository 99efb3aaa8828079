"""The private names and patches of accelerate.

`accelerate launch` uses torch's launcher only for several GPUs. Otherwise each pod would train alone.
"""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from elasticjob.upstream import pytorch, torchrun
from elasticjob.upstream.support import Library

LIBRARY = Library("accelerate", "1.16", "1.16")
_NAMES = ["prepare_simple_launcher_cmd_env", "simple_launcher"]


def install_hook(launch_module: Any) -> None:
    def launch_in_job(arguments: object) -> None:
        command, environment = launch_module.prepare_simple_launcher_cmd_env(arguments)
        os.environ.update(environment)
        if not getattr(torch, "accelerator", torch.cuda).is_available():
            os.environ["ACCELERATE_USE_CPU"] = "true"  # without it, Accelerator() forms no group on CPUs
        torchrun.launch_program(command)

    # Under another launcher, the script uses `accelerate launch` only to pass settings, so we leave it alone.
    is_launcher = "TORCHELASTIC_RUN_ID" not in os.environ
    if is_launcher and LIBRARY.allows("joining the job from a plain `accelerate launch`", _NAMES, launch_module):
        launch_module.simple_launcher = launch_in_job


def unwrap_optimizer(item: Any) -> Any:
    """Its wrapper runs no hooks of its own."""
    return item.optimizer if any(kind.__name__ == "AcceleratedOptimizer" for kind in type(item).__mro__) else item


def is_loader(loader: object) -> bool:
    return hasattr(loader, "base_dataloader")


def why_loader_is_unsupported(loader: object) -> str:
    return LIBRARY.why_not(["iteration", "total_batch_size", "synchronized_generator"], loader)


def batches_per_turn(loader: Any) -> int:
    """Of its inner sampler, for one batch on each rank."""
    shard = loader.batch_sampler
    return 1 if getattr(shard, "split_batches", True) else int(shard.num_processes)


@contextlib.contextmanager
def with_inner_batches(loader: Any, change: Callable[[Any], Any]) -> Iterator[None]:
    """An iterator that begins meanwhile goes through `change` of the batches that the ranks take in turn."""
    base, shard, epoch = loader.base_dataloader, copy.copy(loader.batch_sampler), loader.iteration
    if hasattr(shard, "num_processes"):
        shard.batch_sampler = change(shard.batch_sampler)
    else:
        shard = change(shard)
    loader.base_dataloader = pytorch.with_batches(base, shard)
    try:
        yield
    finally:
        loader.base_dataloader, loader.iteration = base, epoch + (len(shard) == 0)
