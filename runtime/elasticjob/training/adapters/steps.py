"""The loop of `run.steps`, in which the library divides each batch and can add up the gradients itself."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from elasticjob.training.adapters.own_loop import OwnLoop
from elasticjob.training.data.sampler import Position, Sampler, Share
from elasticjob.training.session import Session, Tree


class Step:
    """Iterate over it for this rank's micro-batches, give each one's loss to `backward`, and then `commit`."""

    def __init__(
        self,
        session: Session,
        epoch: int,
        batches: Iterator[Any],
        shares: Sequence[Share],
        commit: Callable[[torch.Tensor | float], float | None],
    ) -> None:
        self.number = session.step + 1  # from 1
        self.epoch = epoch  # from 0
        self.loss = math.nan  # the mean over the global batch, once committed
        self.committed: bool | None = None
        self._batches, self._shares, self._commit = batches, list(shares), commit
        self._ddp, self._is_sharded = session.objects.ddp, session.objects.is_sharded
        self._scale = session.group.world_size if self._ddp or self._is_sharded else 1  # undoes their average
        self._weight: float | None = None
        self._own_loss: torch.Tensor | float = 0.0

    def __iter__(self) -> Iterator[Any]:
        while self._shares:
            batch, share = next(self._batches), self._shares.pop(0)
            is_last = not self._shares
            # A filler is needed only where the other ranks would wait for this pass.
            if share.weight or self._is_sharded or (self._ddp and is_last):
                self._weight = share.weight
                with self._ddp.no_sync() if self._ddp and not is_last else contextlib.nullcontext():
                    yield batch
        self._weight = None

    def backward(self, loss: torch.Tensor) -> None:
        """`loss` is the mean over the current micro-batch."""
        if self._weight is None:
            raise RuntimeError("call step.backward(loss) inside `for batch in step`")
        (loss * (self._weight * self._scale)).backward()
        self._own_loss = self._own_loss + loss.detach().float() * self._weight

    def commit(self) -> bool:
        """True once the gradients are the global batch's, on every rank. False if a peer was lost meanwhile."""
        if self._shares or self.committed is not None:
            raise RuntimeError("call step.commit() once, after `for batch in step` has ended")
        loss = self._commit(self._own_loss)
        self.committed, self.loss = loss is not None, math.nan if loss is None else loss
        return self.committed


class StepLoop(OwnLoop):
    in_place = "summed"
    _position, _loops = Position(), 0
    _loops_done = 0  # by earlier processes of this job

    def mark(self) -> Tree:
        return {"position": list(self._position), "loop": self._loops, "job": self.session.job}

    def restore(self, tree: Tree) -> None:
        """Older checkpoints have the position at their top."""
        self._position = Position(*(tree.get("ranks") or [tree])[0].get("position", tree.get("position", ())))

    def steps(self, loader: Iterable[Any], until: int | None, epochs: int | None) -> Iterator[Step]:
        sampler = loader if isinstance(loader, Sampler) else getattr(loader, "batch_sampler", None)
        if not isinstance(sampler, Sampler):
            raise TypeError("run.steps needs DataLoader(dataset, batch_sampler=elasticjob.Sampler(...))")
        return self._run(loader, sampler, *(math.inf if limit is None else limit for limit in (until, epochs)))

    def _run(self, loader: Iterable[Any], sampler: Sampler, until: float, epochs: float) -> Iterator[Step]:
        session, is_first = self.session, not self.session.has_resumed
        if is_first:
            self.resume()
            if session.job and session.own.get("job") == session.job:
                self._loops_done = session.own["loop"] - (not session.has_stopped)
        self._loops += 1
        session.foresee(min(until, epochs * sampler.steps_per_epoch))
        batches: Iterator[Any] | None = None
        with self.outermost_loop():
            while self._loops > self._loops_done:
                position = self._position = sampler.within_the_data(self._position)
                if session.step >= until or position.epoch >= epochs:
                    break
                if session.must_rejoin:
                    session.rejoin()
                    batches = None
                    continue
                if batches is None or position.offset == 0:
                    sampler.seek(position, session.group.rank, session.group.world_size)
                    batches = iter(loader)
                    if (
                        position.offset and self._loops == self._loops_done + 1
                    ):  # beginning a DataLoader draws a number, which was drawn already
                        session.restore_generators()
                yield from self._one_step(batches, sampler, until, epochs)

    def _one_step(self, batches: Iterator[Any], sampler: Sampler, until: float, epochs: float) -> Iterator[Step]:
        session = self.session
        session.objects.clear_gradients()

        def commit(own_loss: torch.Tensor | float) -> float | None:
            scales = (item.get_scale() for item in session.objects.extra.values() if hasattr(item, "get_scale"))
            if (loss := session.sum_gradients(own_loss / next(scales, 1))) is not None:  # it was scaled for backward
                self._position = sampler.after(self._position)
                session.count_step()
            return loss

        yield (step := Step(session, self._position.epoch, batches, sampler.shares(self._position), commit))
        if step.committed is None:
            raise RuntimeError("every step must end with `if step.commit(): optimizer.step()`")
        if step.committed:
            session.mark()
            session.end_step(is_last=session.step >= until or self._position.epoch >= epochs)
