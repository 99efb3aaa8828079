"""Weights that are NaN or infinite are never saved, so that the last good checkpoint stays the newest."""

from __future__ import annotations

import sys

import torch

from elasticjob.upstream import pytorch


@torch.no_grad()
def has_finite_weights(model: torch.nn.Module, on_host: bool = False) -> bool:
    """Of this rank's shards. A parameter that is not trained may be a mask, with infinite values on purpose.

    `on_host` is for a GPU that may be stuck in a collective: it can still copy, but cannot load a new kernel.
    """
    weights = (pytorch.local_part(each) for each in model.parameters() if each.requires_grad)
    floats = (each.cpu() if on_host else each for each in weights if each.is_floating_point())
    return all(each.sum(dtype=torch.float32).isfinite() for each in floats)


def say_not_saved(step: int) -> None:
    sys.stderr.write(f"elasticjob: step {step} is not saved, because its weights are NaN or infinite\n")
