"""Finds the schedulers, scalers and further optimizers that a script has left out of `extra`."""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import torch

from elasticjob.hooks.installed import callers
from elasticjob.training.state.objects import FOUND, Objects
from elasticjob.upstream.accelerate import unwrap_optimizer

_DEPTH = 3  # as in self.parts["schedulers"][0]
_LARGEST = 256  # a larger container holds data
_CLOSED = (type, ModuleType, FunctionType, torch.Tensor, torch.optim.Optimizer, str, bytes)


def _parts(item: Any) -> list[Any]:
    """It calls no method of the item's own. Some dicts, such as those of transformers, would import their values."""
    if issubclass(type(item), _CLOSED):
        return []
    for kind in (list, tuple):
        if issubclass(type(item), kind):
            return list(kind.__iter__(item)) if kind.__len__(item) <= _LARGEST else []
    try:
        values = dict.values(item if issubclass(type(item), dict) else object.__getattribute__(item, "__dict__"))
    except Exception:  # it has no attributes, or is a proxy
        return []
    return list(values) if len(values) <= _LARGEST else []


def _reachable(roots: Iterable[object]) -> list[Any]:
    """Nearest first, and so in the same order in every process."""
    seen = level = {id(item): item for item in roots}
    for _ in range(_DEPTH):
        level = {id(part): part for item in level.values() for part in _parts(item) if id(part) not in seen}
        seen = {**seen, **level}
    return [unwrap_optimizer(item) for item in seen.values() if hasattr(type(item), "load_state_dict")]


def left_out(objects: Objects) -> dict[str, Any]:
    """Among what the variables of the calling code lead to. Each is named by its class, and numbered."""
    frames = [frame for frame in callers(sys._getframe()) if frame.f_globals.get("__name__", "")[:11] != "elasticjob."]
    candidates = _reachable(item for frame in frames for item in (*frame.f_locals.values(), *frame.f_globals.values()))
    weights, known = set(map(id, objects.parameters())), [*objects.optimizers.values(), *objects.extra.values()]
    optimizers = [
        item
        for item in candidates
        if isinstance(item, torch.optim.Optimizer)
        if all(id(each) in weights for group in item.param_groups for each in group["params"] if each.requires_grad)
    ]
    ours = set(map(id, [*optimizers, *known]))
    others = [
        item
        for item in candidates
        if not isinstance(item, (torch.nn.Module, torch.optim.Optimizer))
        if hasattr(type(item), "get_scale") or id(unwrap_optimizer(getattr(item, "optimizer", None))) in ours
        if hasattr(type(item), "get_scale") or hasattr(type(item), "step")
    ]
    # A wrapper, such as SequentialLR, saves the state of the schedulers inside it.
    wrapped = [part for item in (*others, *known) for part in _parts(item)]
    taken = set(map(id, [*known, *wrapped, *(inner for part in wrapped if type(part) is list for inner in part)]))
    found, counts = {}, collections.Counter[str]()
    for item in {id(item): item for item in (*optimizers, *others) if id(item) not in taken}.values():
        kind = type(item).__name__
        counts[kind] += 1
        found[f"{FOUND}{kind} {counts[kind]}"] = item
    return found
