"""A step and an evaluation of Hugging Face's Trainer at another size. Each loss is computed as at the starting size."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from elasticjob.training.data import sources
from elasticjob.training.data.dealing import Layout, Piece, passes_of
from elasticjob.training.data.dealt_loader import Pass, StandIn
from elasticjob.training.data.sources import Source
from elasticjob.training.session import Session
from elasticjob.upstream import accelerate, pytorch, transformers, trl


def _label_counts(trainer: Any, session: Session, passes: Sequence[Pass], turns: int, ranks: int) -> list[int | None]:
    """For each pass, what Trainer would divide its loss by: the labels of a step, on all ranks or on one.

    `turns` is 0 for a training step. In an evaluation, each of so many turns is counted by itself.
    """
    columns = 1 if trainer.args.average_tokens_across_devices else ranks
    own = [transformers.count_labels(trainer, each.batch) for each in passes]
    places = [(each.piece.turn if turns else 0) * columns + each.piece.rank % columns for each in passes]
    counts = [0] * (max(turns, 1) * columns)
    for each, place, labels in zip(passes, places, own):
        counts[place] += (labels or 0) if each.piece.weight else 0
    totals = session.group.begin_sum(*counts)()
    return [None if labels is None else totals[place] for place, labels in zip(places, own)]


class Step:
    def __init__(self, trainer: Any, session: Session, layout: Layout, passes: list[Pass], calls: int) -> None:
        """Trainer makes so many `calls` of training_step. The last one runs all passes."""
        self._trainer, self._session, self._layout, self._passes, self._calls = trainer, session, layout, passes, calls
        self._labels = _label_counts(trainer, session, passes, 0, layout.ranks)
        real, fillers = ([each.batch for each in passes if bool(each.piece.weight) is kind] for kind in (True, False))
        self._flos = float(trainer.current_flos + sum(map(trainer.floating_point_ops, real)))
        tokens = sum(transformers.count_tokens(trainer, batch) for batch in real)
        tokens, self._filler_tokens = session.group.begin_sum(tokens, sum(map(trl.count_tokens, fillers)))()
        self._tokens = trainer.state.num_input_tokens_seen + tokens

    def run(self, training_step: Callable[..., Any], model: Any) -> Any:
        """Returns this rank's part of the loss, such that the mean over the ranks is that of the starting size."""
        trainer, ranks = self._trainer, self._layout.ranks
        self._calls -= 1
        total = transformers.zero_loss(trainer)
        for place, ((piece, batch), labels) in enumerate(zip(self._passes, self._labels) if not self._calls else ()):
            factor = piece.weight * self._session.group.world_size / ranks  # DDP divides by the present size
            # Some models divide by that count, and others take their own mean. This suits both.
            labels_of_piece = transformers.as_count(trainer, labels, piece.weight or 1)
            is_last = place == len(self._passes) - 1
            syncing = contextlib.nullcontext() if is_last else transformers.without_sync(trainer, model)
            with syncing, transformers.with_world_size(trainer, ranks), pytorch.scaled_backward(factor):
                total = total + training_step(model, batch, labels_of_piece) * factor
        return total

    def has_run(self) -> bool:
        return not self._calls

    def correct_totals(self) -> None:
        """Trainer has counted the batches that it saw, and TRL has counted the fillers too."""
        self._trainer.state.num_input_tokens_seen, self._trainer.current_flos = self._tokens, self._flos
        trl.set_tokens(self._trainer, trl.tokens(self._trainer) - self._filler_tokens)


class Evaluation(StandIn):
    """The batches of the starting size. accelerate reads two of its attributes, to drop what is not a real sample."""

    def __init__(self, trainer: Any, session: Session, ranks: int, loader: Any, source: Source) -> None:
        super().__init__(loader, source, self._batches)
        self.end_of_dataloader, self.remainder = False, -1
        self.labels: int | None = None  # what Trainer would divide the present batch's loss by
        self._trainer, self._session, self._ranks = trainer, session, ranks

    def __len__(self) -> int:
        return -(-super().__len__() * self._ranks // self._session.group.world_size)

    def _batches(self) -> Iterator[Any]:
        assert self.source.turns is not None
        group, turns = self._session.group, self.source.turns()
        together = group.world_size // math.gcd(group.world_size, self._ranks)  # so many turns need no filler
        deals: list[list[list[Piece]]] = []
        while some := list(itertools.islice(turns, together)):
            deals.append(passes_of(some, group.world_size))
        own = [row[group.rank].samples for deal in deals for row in deal]
        loaded, left = iter(pytorch.with_batches(self.loader.base_dataloader, own)), len(self.loader.dataset)
        with accelerate.as_active_loader(self._trainer.accelerator, self):
            for deal in deals:
                passes = [Pass(row[group.rank], next(loaded)) for row in deal]
                counts = _label_counts(self._trainer, self._session, passes, together, self._ranks)
                for row, (_, batch), self.labels in zip(deal, passes, counts):
                    # The starting size fills its last turn with the first samples again, and drops their results.
                    self.remainder = min(left, sum(len(piece.samples) for piece in row if piece.weight))
                    self.end_of_dataloader = self.remainder < group.world_size * len(row[0].samples)
                    left -= self.remainder
                    if self.remainder:
                        yield batch


def evaluation_source(trainer: Any, loader: Any, ranks: int) -> Source | None:
    """None if the loader cannot be dealt."""
    if not (accelerate.is_loader(loader) and sources.has_batch_sampler(loader)) or trainer.args.batch_eval_metrics:
        return None
    source = sources.source_of(loader, Layout(ranks, 0, 1), trainer.args.process_index, trainer.args.world_size)
    return source if source.turns and source.is_even else None
