"""What Trainer adds up between two lines of its log, and over the whole training. It saves none of that itself."""

from __future__ import annotations

import time
from typing import Any

import torch

from elasticjob.training.session import Session, Tree
from elasticjob.upstream import transformers, trl


class Totals:
    def __init__(self, trainer: Any, session: Session, saved: Tree) -> None:
        self._trainer, self._session = trainer, session
        self.began: float = saved.get("began", time.time())
        self.carried: float = saved.get("loss", 0.0)  # of earlier rounds, and not yet in Trainer's own sum
        self.last: list[Any] = saved.get("last", [None, None])  # the gradient's norm and the rate of the last step
        self._own = transformers.zero_loss(trainer) + self.carried
        self._of_all: Any = [self.carried, saved.get("flos", 0.0)]  # the ranks' mean loss, and their operations
        if saved:
            transformers.restore_totals(trainer, saved["trainer"])
            trl.set_tokens(trainer, saved["tokens"])
            trainer.current_flos = saved["flos"] / session.group.world_size

    def add(self, loss: torch.Tensor) -> torch.Tensor:
        """Returns what Trainer should add to its sum."""
        self._own = self._own + loss.nan_to_num(0.0, 0.0, 0.0)
        carried, self.carried = self.carried, 0.0
        return loss + carried if carried else loss

    def share(self) -> None:
        """Before each update, since any rank may be lost after it."""
        group = self._session.group
        loss = self._own.double() / group.world_size
        self._of_all = torch.stack([loss, torch.full_like(loss, self._trainer.current_flos)])
        group.all_reduce(self._of_all)

    def state(self, is_saving: bool) -> Tree:
        """A save adds the operations to Trainer's own state."""
        trainer, (loss, flos) = self._trainer, self._of_all
        if transformers.has_logged_this_step(trainer):
            self._own, self.carried, loss = transformers.zero_loss(trainer), 0.0, 0.0
        own = {
            "began": self.began,
            "loss": loss,
            "flos": flos if trainer.current_flos and not is_saving else 0.0,
            "last": self.last,
        }
        return {**own, "trainer": transformers.totals(trainer), "tokens": trl.tokens(trainer)}
