"""One of Lightning's batches at another size. Lightning sees one batch, and its hooks run once, as they would have."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from elasticjob.training.data.dealt_loader import Pass
from elasticjob.upstream import lightning, pytorch


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name[0] != "_" and name != "training"}


def traces(module: torch.nn.Module) -> list[object]:
    """They change if a step keeps something in the module's own attributes."""
    return [
        len(value)
        if type(value) is list
        else (id(value), pytorch.version_of(value) if torch.is_tensor(value) and not value.is_inference() else 0)
        for value in _attributes(module).values()
    ]


@contextlib.contextmanager
def _leaving_no_trace(module: torch.nn.Module) -> Iterator[None]:
    """In the module's own attributes, such as a list of outputs. Those are about one starting rank's batches."""
    own = _attributes(module)
    lengths = {name: len(value) for name, value in own.items() if type(value) is list}
    totals = {name: value.clone() for name, value in own.items() if torch.is_tensor(value) and value.ndim == 0}
    yield
    for name, length in lengths.items():
        del own[name][length:]
    vars(module).update({**own, **totals})


@contextlib.contextmanager
def _as_pass(trainer: Any, each: Pass, batch: Any, is_own: bool) -> Iterator[None]:
    """What all ranks add up counts each real pass. What a rank keeps to itself counts only its own, the last one."""
    module = trainer.lightning_module
    with contextlib.ExitStack() as stack:
        stack.enter_context(lightning.logging_as(trainer, batch, is_own, each.piece.weight))
        if not each.piece.weight:
            stack.enter_context(lightning.keeping_metric_objects(module))
        if not is_own:
            stack.enter_context(_leaving_no_trace(module))
        yield


def _with_batches(trainer: Any, passes: list[Pass], own_batch: Any) -> Iterator[tuple[Pass, Any, bool]]:
    """Lightning has moved the last batch to the device itself."""
    for each in passes[:-1]:
        yield each, lightning.on_device(trainer, each.batch), False
    yield passes[-1], own_batch, True


def train(
    trainer: Any, passes: list[Pass], ranks: int, own_batch: Any, closure_for: Callable[[Any, float, bool], Any]
) -> Any:
    """`closure_for` gets a batch, the factor for its gradients, and whether it is the first. It runs one pass."""
    for place, (each, batch, is_own) in enumerate(_with_batches(trainer, passes, own_batch)):
        factor = each.piece.weight * trainer.world_size / ranks  # DDP divides by the present size
        with _as_pass(trainer, each, batch, is_own), lightning.without_sync(trainer, not is_own):
            result = closure_for(batch, factor, place == 0)
    return result


def evaluate(trainer: Any, passes: list[Pass], step: Callable[..., Any], own_batch: Any, *args: Any) -> Any:
    for each, batch, is_own in _with_batches(trainer, passes, own_batch):
        with _as_pass(trainer, each, batch, is_own):
            output = step(batch, *args)
    return output
