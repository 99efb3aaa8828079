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
        self._sums: Any = saved.get("sums", [0.0, 0.0])  # the ranks' mean loss and operations, since the last log line
        self.carried: float = self._sums[0] * saved.get("has_loss", False)  # not yet in Trainer's own sum
        self.last: list[Any] = saved.get("last", [None, None])  # the gradient's norm and the rate of the last step
        self._own = transformers.zero_loss(trainer) + self.carried
        if saved:
            transformers.restore_totals(trainer, saved["trainer"])
            trl.set_tokens(trainer, saved["tokens"])
            trainer.current_flos = float(self._sums[1] * saved["has_flos"] * saved["ranks"] / session.group.world_size)
        self._ranks: int = saved.get("ranks", 1)

    def add(self, loss: torch.Tensor) -> torch.Tensor:
        """Returns what Trainer should add to its sum."""
        self._own = self._own + loss.nan_to_num(0.0, 0.0, 0.0)
        carried, self.carried = self.carried, 0.0
        return loss + carried if carried else loss

    def share(self) -> None:
        """Before each update, since any rank may be lost after it."""
        group = self._session.group
        self._sums, self._ranks = group.begin_mean(float(self._own), self._trainer.current_flos), group.world_size

    def state(self, is_saving: bool) -> Tree:
        """A save adds the operations to Trainer's own state."""
        trainer = self._trainer
        if has_logged := transformers.has_logged_this_step(trainer):
            self._own, self.carried = transformers.zero_loss(trainer), 0.0
        sums = {"sums": self._sums, "ranks": self._ranks, "has_loss": not has_logged}
        sums["has_flos"] = bool(trainer.current_flos) and not is_saving
        own = {"began": self.began, "last": self.last, "tokens": trl.tokens(trainer)}
        return {**sums, **own, "trainer": transformers.totals(trainer)}
