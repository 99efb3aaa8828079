"""The state in the ranks' own processes. It goes from those that have the newest to those that do not."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import torch

from elasticjob.training.group.process_group import ProcessGroup
from elasticjob.training.state.tree import Key, Tree, map_tensors, read_tree, tensors_of, to_outline
from elasticjob.training.stores import Version

PIECE_BYTES = 32 << 20  # the most of a GPU's tensor that is in host memory at once
_OPTIMIZERS = ("optimizer", "optimizer_states")
_CPU = torch.device("cpu")


class Peers:
    def __init__(self, device: torch.device = _CPU, live: Tree | None = None) -> None:
        """A rank receives into the tensors of `live`. Without those, it keeps its own state until all has arrived."""
        self._device, self._live = device, live or {}
        self._tree: Tree | None = None
        self._versions: list[Version] = []

    def write(self, tree: Tree, group: ProcessGroup) -> None:
        self._tree = tree

    def newest(self, group: ProcessGroup, above: Version) -> Version:
        self._versions = [Version(*row) for row in group.gather(*Version.of(self._tree))]
        return max(self._versions)

    def read(self, group: ProcessGroup) -> Tree | None:
        for sender, receiver in plan(self._versions):
            if group.rank == sender:
                send(group, self._tree or {}, receiver)
            elif group.rank == receiver:
                self._tree = receive(group, sender, tensors_of(self._live), self._device)
        return self._tree


def plan(versions: Sequence[Any]) -> list[tuple[int, int]]:
    """Senders and receivers, in order, given each rank's version. A rank that has received helps to send."""
    newest = max(versions)
    holders = [rank for rank, version in enumerate(versions) if version == newest][::-1]  # rank 0 has to save
    behind = [rank for rank, version in enumerate(versions) if version != newest]
    pairs: list[tuple[int, int]] = []
    while behind:
        wave, behind = behind[: len(holders)], behind[len(holders) :]
        pairs += zip(holders, wave)
        holders += wave
    return pairs


def collect(group: ProcessGroup, own: Tree) -> list[Tree]:
    """Every rank's tree on rank 0, and only its own on any other rank."""
    if group.rank:
        send(group, own, 0)
        return [own]
    return [own, *(receive(group, rank, {}, _CPU) for rank in range(1, group.world_size))]


def as_bytes(data: torch.Tensor | bytearray | memoryview) -> torch.Tensor:
    """gloo does not support every dtype."""
    if not isinstance(data, torch.Tensor):
        return torch.frombuffer(data, dtype=torch.uint8)
    return data.detach().reshape(-1).view(torch.uint8)


def device_for(key: Key, tensor: torch.Tensor, device: torch.device) -> torch.device:
    """Where a new tensor of a tree belongs. An optimizer keeps those that it loads, and its counters on the CPU."""
    return device if key[0] in _OPTIMIZERS and tensor.dim() else _CPU


def _pieces(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    return as_bytes(tensor).split(PIECE_BYTES) if tensor.numel() else []


def send(group: ProcessGroup, tree: Tree, receiver: int) -> None:
    outline = as_bytes(to_outline(tree))
    group.send(torch.tensor([len(outline)], device="cpu"), receiver)
    group.send(outline, receiver)
    for tensor in tensors_of(tree).values():
        for piece in _pieces(tensor.contiguous()):
            group.send(piece.cpu(), receiver)


def receive(group: ProcessGroup, sender: int, live: dict[Key, torch.Tensor], device: torch.device) -> Tree:
    def fill(key: Key, outline: torch.Tensor) -> torch.Tensor:
        own = live.get(key)
        if own is not None and (own.shape, own.dtype) != (outline.shape, outline.dtype):
            own = None
        if own is not None and own.is_contiguous():
            tensor = own
        else:
            tensor = torch.empty(outline.shape, dtype=outline.dtype, device=device_for(key, outline, device))
        for piece in _pieces(tensor):
            on_host = piece if piece.is_cpu else torch.empty_like(piece, device="cpu")
            group.receive(on_host, sender)
            piece.copy_(on_host)  # which does nothing if they are the same
        return own.copy_(tensor) if own is not None and key[0] == "model" else tensor

    length = torch.zeros(1, dtype=torch.int64, device="cpu")
    group.receive(length, sender)
    group.receive(as_bytes(outline := bytearray(int(length))), sender)
    tree: Tree = map_tensors(read_tree(io.BytesIO(outline)), fill)
    return tree
