"""What the adapters for Trainer and Lightning share. They import no framework, and use the script's own."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from elasticjob.protocol.reasons import Reason
from elasticjob.training.data.sampler import Sampler
from elasticjob.training.session import Adapter, Session, warn
from elasticjob.upstream.support import Unsupported

_KEPT = ("collate_fn", "num_workers", "pin_memory", "worker_init_fn", "timeout", "multiprocessing_context")


class Settings(NamedTuple):
    global_batch: int | None  # None keeps the one that the script has with so many pods
    pods: int
    folder: str | os.PathLike[str] | None
    save_every: int | None = 100
    keep: int = 3


class FrameworkAdapter(Adapter):
    session: Session  # of the latest training
    sampler: Sampler

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self.trainer, self.settings = trainer, settings

    def install(self) -> None:
        raise NotImplementedError

    def refuse_training_alone(self, world_size: int, fix: str) -> None:
        if int(os.environ.get("WORLD_SIZE", world_size)) != world_size:
            raise RuntimeError(f"each of the job's {os.environ['WORLD_SIZE']} processes would train alone: {fix}")

    def deal(self, loader: Any, batch: int, passes: int, **order: Any) -> DataLoader[Any]:
        """A loader of the same data with our sampler. `batch` and `passes` are the script's own, for one rank."""
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            raise TypeError(
                "elasticjob.attach needs one DataLoader, over a dataset that has a length and can be indexed"
            )
        ranks = self.settings.pods * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        global_batch = self.settings.global_batch or batch * passes * ranks
        self.settings = self.settings._replace(global_batch=global_batch)  # since we change the script's `passes`
        self.sampler = Sampler(loader.dataset, global_batch, batch, **order)  # type: ignore[arg-type]
        kept = {name: getattr(loader, name) for name in _KEPT}
        if loader.num_workers:
            kept |= {"persistent_workers": loader.persistent_workers, "prefetch_factor": loader.prefetch_factor}
        return DataLoader(loader.dataset, batch_sampler=self.sampler, **kept)


def attach(kind: type[FrameworkAdapter], trainer: Any, settings: Settings) -> None:
    if earlier := vars(trainer).get("elasticjob_adapter"):  # from the manifest
        earlier.settings = settings
        return
    adapter = kind(trainer, settings)
    try:
        adapter.check()
    except Unsupported as error:
        alone = "The Trainer runs without ElasticJob's library, so each resize starts it as the script says"
        warn(Reason.UNSUPPORTED_LIBRARY, f"{error}. {alone}")
    else:
        trainer.elasticjob_adapter = adapter
        adapter.install()
