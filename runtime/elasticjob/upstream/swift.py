"""The private names and the patches of ms-swift."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elasticjob.protocol.settings import variable
from elasticjob.upstream import torchrun
from elasticjob.upstream.patches import overriding
from elasticjob.upstream.support import Library

LIBRARY = Library("swift", "4.6", "4.6")
_OF_SAMPLER = ["total_samples", "batch_size", "tp_size", "rank", "world_size"]


def launch_in_job(main_module: Any) -> None:
    """It starts torchrun only if NPROC_PER_NODE is set."""
    if LIBRARY.allows("joining the job from `swift`", ["subprocess.run", "use_torchrun"], main_module):
        os.environ.setdefault("NPROC_PER_NODE", os.environ["PET_NPROC_PER_NODE"])
        torchrun.run_in_place_of_this_process(main_module)


def keep_one_folder(utils_module: Any) -> None:
    """It would make a new folder at each start, and so never find its checkpoints again."""
    if LIBRARY.allows("keeping one output folder for the job", ["add_version_to_work_dir"], utils_module):
        utils_module.add_version_to_work_dir = lambda folder: str(Path(folder, os.environ[variable("run_id")]))


def is_loader(loader: object) -> bool:
    """It only moves each batch to the device."""
    is_own = (type(loader).__module__, type(loader).__name__) == ("swift.dataloader.shard", "DataLoaderShard")
    batches: Any = getattr(loader, "batch_sampler", None)
    return is_own and not LIBRARY.why_not(_OF_SAMPLER, batches) and batches.tp_size == 1


def _of_rank(loader: Any, ranks: int) -> Any:
    batches = copy.copy(loader.batch_sampler)
    batches.total_samples = len(loader.dataset) // ranks
    return batches


def count_turns(loader: Any, ranks: int) -> int:
    return len(_of_rank(loader, ranks))


def turns(loader: Any, ranks: int) -> Iterator[list[Any]]:
    columns = []
    for rank in range(ranks):
        with overriding(batches := _of_rank(loader, ranks), rank=rank, world_size=ranks):
            columns.append(list(batches))
    return map(list, zip(*columns))
