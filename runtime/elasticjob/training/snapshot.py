"""The small part of a run's state, as it was when the last step ended.

A step that fails may already have changed a scheduler, a scaler or the statistics of a batch norm. The weights and the
optimizer's tensors are not copied, because they change only inside the optimizer's step.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from elasticjob.training.checkpoint.state import State, Tree
from elasticjob.training.hand_over.files import NotHandedOver
from elasticjob.upstream import pytorch

_SMALL_ELEMENTS = 1 << 16
_PLAIN = {int, float, bool, str, type(None)}


@dataclasses.dataclass
class _Held:
    """A tensor in a snapshot. Two are equal if the tensor has not changed between them."""

    identity: int
    version: int
    live: torch.Tensor = dataclasses.field(compare=False)
    copied: torch.Tensor | None = dataclasses.field(compare=False)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Held:
        copied = tensor.detach().clone() if tensor.numel() <= _SMALL_ELEMENTS else None
        address = 0 if type(tensor) is not torch.Tensor else tensor.data_ptr()
        return cls(address, pytorch.version_of(tensor), tensor, copied)


def freeze(node: Any) -> Any:
    if type(node) in _PLAIN:
        return node
    if isinstance(node, torch.Tensor):
        return _Held.of(node)
    if isinstance(node, dict):
        frozen = copy.copy(node)
        for name, value in node.items():
            frozen[name] = freeze(value)
        return frozen
    if type(node) in (list, tuple):
        return node[:] if _PLAIN.issuperset(map(type, node)) else type(node)(map(freeze, node))
    return copy.deepcopy(node)


def thaw(node: Any, name: str = "") -> Any:
    if isinstance(node, _Held):
        if node.copied is None and pytorch.version_of(node.live) != node.version:
            raise _half_updated(name)
        return node.live if node.copied is None else node.copied
    if isinstance(node, dict):
        thawed = copy.copy(node)
        for key, value in node.items():
            thawed[key] = thaw(value, name or key)
        return thawed
    return type(node)(thaw(value, name) for value in node) if type(node) in (list, tuple) else node


def _half_updated(name: str) -> NotHandedOver:
    return NotHandedOver(f"the round ended in a step that had updated only a part of the state, as {name!r} shows")


def settings_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [{name: value for name, value in group.items() if name != "params"} for group in optimizer.param_groups]


def with_settings(saved: Tree, settings: list[dict[str, Any]]) -> Tree:
    return {**saved, "param_groups": [{**group, **own} for group, own in zip(saved["param_groups"], settings)]}


class Buffers:
    """A module's buffers, found once, since a walk through a large model at every step would be slow."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._places = [
            (f"{prefix}.{name}".lstrip("."), owner, name)
            for prefix, owner in module.named_modules()
            for name, buffer in owner.named_buffers(recurse=False)
            if buffer.numel() <= _SMALL_ELEMENTS  # a larger one is a constant, such as a mask
        ]

    def live(self) -> dict[str, torch.Tensor]:
        return {key: getattr(owner, name) for key, owner, name in self._places}


def overlay(weights: Tree, buffers: Tree) -> Tree:
    merged = copy.copy(weights)
    merged.update({name: value for name, value in buffers.items() if name in weights})
    return merged


def _versions(tensors: Iterable[torch.Tensor]) -> int:
    return sum(map(pytorch.version_of, tensors))


class Snapshots:
    def __init__(self, state: State) -> None:
        self._state = state
        modules = {name: item for name, item in state.extra.items() if isinstance(item, torch.nn.Module)}
        self._buffers = {name: Buffers(module) for name, module in {"": state.model, **modules}.items()}
        # Of modules and optimizers, only the versions of their parameters are kept.
        self._parameters = {name: list(module.parameters()) for name, module in modules.items()}
        for name, item in state.extra.items():
            if isinstance(item, torch.optim.Optimizer):
                self._parameters[name] = [parameter for group in item.param_groups for parameter in group["params"]]
        self._weights = list(state.model.parameters())
        self._extra: dict[str, Any] = {}
        self._changed_before: set[str] | None = None
        self.take()

    def why_not_reversible(self) -> str:
        """Why `put_back` might not undo a whole step."""
        return f"extra[{name!r}] is a module or an optimizer" if (name := next(iter(self._parameters), "")) else ""

    def take(self, ends_step: bool = False) -> None:
        state, extra = self._state, self._freeze_extra()
        if ends_step:
            changed = {name for name in extra if extra[name] != self._extra[name]}
            before = self._changed_before if self._changed_before is not None else state.each_step
            state.each_step, self._changed_before = sorted(changed if before is None else changed & {*before}), changed
        self._extra, self._progress = extra, state.progress()
        self._settings = freeze(settings_of(state.optimizer))
        self._saved_buffers = freeze({name: buffers.live() for name, buffers in self._buffers.items()})
        self._weights_version = _versions(self._weights)

    def _freeze_extra(self) -> dict[str, Any]:
        return {
            name: _versions(self._parameters[name]) if name in self._parameters else freeze(self._state.of_extra(name))
            for name in self._state.extra
        }

    def have_weights_changed(self) -> bool:
        return _versions(self._weights) != self._weights_version

    def tree(self) -> Tree:
        """The whole state as of the snapshot. The optimizer must not have stepped since."""
        tree, buffers = {**self._state.tree(), **self._progress}, thaw(self._saved_buffers)
        tree["model"] = overlay(tree["model"], buffers[""])
        tree["optimizer"] = with_settings(tree["optimizer"], thaw(self._settings))
        for name, frozen in self._extra.items():
            if name not in self._parameters:
                tree["extra"][name] = thaw(frozen, name)
            elif frozen != _versions(self._parameters[name]):
                raise _half_updated(name)
            elif name in buffers:
                tree["extra"][name] = overlay(tree["extra"][name], buffers[name])
        return tree

    def tree_after_update(self, is_in_doubt: bool) -> Tree:
        """The whole state, if the optimizer has stepped but the rest of that step has not run.

        `is_in_doubt` says that a collective of NCCL's has begun since then, and may have failed without an error.
        """
        state, extra = self._state, self._freeze_extra()
        for name, item in state.extra.items():
            needs_no_result = _steps_by_itself(item) or hasattr(item, "get_scale")
            if is_in_doubt and not needs_no_result and extra[name] != self._extra[name]:
                raise NotHandedOver(f"{name!r} had changed in a step whose last collective may have failed")
        tree = state.tree()
        tree["extra"].update({name: thaw(frozen) for name, frozen in extra.items() if name not in self._parameters})
        for name in state.extra if state.each_step is None else state.each_step:
            if extra[name] != self._extra[name]:
                continue
            if state.each_step is not None and _steps_by_itself(state.extra[name]):
                tree["behind"].append(name)
            elif hasattr(state.extra[name], "get_scale"):
                tree["extra"][name] = tree["extra"][name] and pytorch.scaler_after_update(tree["extra"][name])
            else:
                raise _half_updated(name)
        return tree

    def put_back(self) -> None:
        state = self._state
        for group, settings in zip(state.optimizer.param_groups, thaw(self._settings)):
            group.update(settings)
        state.restore_extra(
            {name: thaw(frozen, name) for name, frozen in self._extra.items() if name not in self._parameters}
        )
        with torch.no_grad():
            for name, saved in thaw(self._saved_buffers).items():
                for key, buffer in self._buffers[name].live().items():
                    buffer.copy_(saved[key])
        state.restore_progress(self._progress)
        self.take()


def _steps_by_itself(item: object) -> bool:
    """Whether it is a scheduler whose `step` needs no argument."""
    return hasattr(item, "get_last_lr") and not isinstance(item, torch.optim.lr_scheduler.ReduceLROnPlateau)
