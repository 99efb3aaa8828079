"""The hand-over of sharded state. No rank has all of it, so shards must reach another pod before theirs is gone."""

from __future__ import annotations

import collections
import io
import json
import math
import os
import time
import zlib
from collections.abc import Callable
from typing import Any

import torch

from elasticjob.protocol.reasons import Reason
from elasticjob.protocol.settings import variable
from elasticjob.training.agent_link import AgentLink
from elasticjob.training.checkpoint import shards
from elasticjob.training.checkpoint.state import Key, Tree, map_tensors, meta_tensor, read_tree
from elasticjob.training.groups import transfer
from elasticjob.training.groups.process_group import ProcessGroup
from elasticjob.training.hand_over import files, placement
from elasticjob.training.hand_over.placement import Box, Place
from elasticjob.upstream import pytorch

_STEPS_PER_COPY = 40  # in time, so that copies take a fortieth of it

Piece = tuple[str, list[int], torch.Tensor]  # a tensor's name, where in that tensor the piece begins, and its values


def to_record(tree: Tree, world_size: int) -> Tree:
    """This rank's pieces, and the rest of the tree with a meta tensor in the place of each sharded one."""
    pieces: list[Piece] = []
    elements = 0

    def split(key: Key, tensor: torch.Tensor) -> torch.Tensor:
        nonlocal elements
        if not shards.is_sharded(tensor):
            return tensor
        pieces.append((shards.name_of(key), *pytorch.local_shard(tensor)))
        elements += tensor.numel()
        return meta_tensor(tensor)

    rest = map_tensors(tree, split)
    return {"version": [tree["step"], tree["marks"], world_size], "elements": elements, "rest": rest, "pieces": pieces}


def _digest(text: object) -> int:
    return zlib.crc32(str(text).encode())


class Copies:
    def __init__(self, link: AgentLink, group: ProcessGroup) -> None:
        self.of_leavers: list[Piece] = []
        self._link, self._group = link, group
        self._due_at = 0.0 if link.orders.memory else math.inf

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def make(self, record: Tree) -> None:
        """Call it on every rank. Each keeps its own pieces of this step, with those of a rank on another node."""
        began, (_, last, copy) = time.monotonic(), self._link.orders.memory
        holders = placement.holders_of_copies(self._places(record, False))
        why = files.why_no_room(4 * files.size_of(record)) if holders else ""
        if not holders or self._group.is_true_on_any(why):
            if why:
                self._link.warn(Reason.NO_HAND_OVER, f"A lost pod costs the steps since the last save, because {why}")
            self._due_at = math.inf
            files.clear(last, copy)
            return
        received = self._exchange(record, holders)
        self._group.gather(0)  # so that nobody drops the last copy while this one may still fail
        files.write(copy, {**record, "pieces": [*record["pieces"], *received]}, replace=True)
        files.clear(last)
        self._due_at = time.monotonic() + _STEPS_PER_COPY * (time.monotonic() - began)

    def take_from_leavers(self, record: Tree) -> None:
        """Call it on every rank."""
        places = self._places(record, self._link.orders.leaving)
        self.of_leavers = self._exchange(record, placement.holders_for_leavers(places))

    def _places(self, record: Tree, is_leaving: bool) -> list[Place]:
        layout = [(name, offsets, list(values.shape)) for name, offsets, values in record["pieces"]]
        own = (*(_digest(os.environ.get(variable(name))) for name in ("node", "pod")), _digest(layout), is_leaving)
        return [Place(node, pod, layout, bool(leaves)) for node, pod, layout, leaves in self._group.gather(*own)]

    def _exchange(self, record: Tree, holders: dict[int, int]) -> list[Piece]:
        group = self._group
        archive = _to_archive({"pieces": record["pieces"]}) if group.rank in holders else b""
        sizes = group.gather(len(archive))
        coming = {sender: bytearray(sizes[sender][0]) for sender, holder in holders.items() if holder == group.rank}
        sends = [(_as_tensor(archive), holders[group.rank])] if archive else []
        group.exchange(sends, [(_as_tensor(data), sender) for sender, data in coming.items()])
        return [piece for data in coming.values() for piece in read_tree(io.BytesIO(data))["pieces"]]


def _to_archive(tree: Tree) -> memoryview:
    buffer = io.BytesIO()
    torch.save(tree, buffer)
    return buffer.getbuffer()


def _as_tensor(data: Any) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def assemble(group: ProcessGroup, records: list[Tree], allocate: Callable[[Key, torch.Tensor], Any]) -> Tree | None:
    """The newest step of which all pieces are left, sharded as this round's tensors are. Call it on every rank."""
    outlines = [
        [record["version"], record["elements"], [[name, at, list(part.shape)] for name, at, part in record["pieces"]]]
        for record in records
    ]
    of_ranks = _gather_json(group, outlines)
    if (version := _newest_whole(of_ranks)) is None:
        return None
    own = [record for record in records if record["version"] == version]
    held = collections.defaultdict(list)  # by name: the holder, the piece's number there, and its place
    for rank, of_rank in enumerate(of_ranks):
        pieces = [piece for other, _, pieces in of_rank if other == version for piece in pieces]
        for number, (name, offsets, sizes) in enumerate(pieces):
            held[name].append((rank, number, Box(offsets, sizes)))

    rest = {"archive": bytes(_to_archive(own[0]["rest"]))} if own else {}  # whole, so meta tensors stay as they are
    rest = transfer.newest_tree(
        group, rest, [any(other == version for other, *_ in each) for each in of_ranks], torch.device("cpu")
    )

    requests, targets = [], []

    def place(key: Key, outline: torch.Tensor) -> Any:
        if not outline.is_meta:
            return outline
        tensor, pieces = allocate(key, outline), held[shards.name_of(key)]
        at, local = pytorch.local_shard(tensor) if shards.is_sharded(tensor) else ([0] * tensor.dim(), tensor)
        wanted = Box(at, local.shape)
        for index, part in placement.sources(wanted, [(rank, box) for rank, _, box in pieces], group.rank):
            requests.append([*pieces[index][:2], part.offsets, part.sizes])
            targets.append(local[part.slices(wanted)])
        return tensor

    tree: Tree = map_tensors(read_tree(io.BytesIO(rest["archive"])), place)
    _fetch(group, [piece for record in own for piece in record["pieces"]], requests, targets)
    return tree


def _newest_whole(of_ranks: list[Any]) -> list[int] | None:
    found: dict[tuple[int, ...], dict[object, int]] = collections.defaultdict(dict)
    needed = {}
    for version, elements, pieces in (outline for of_rank in of_ranks for outline in of_rank):
        needed[tuple(version)] = elements
        found[tuple(version)].update({(name, *at, *sizes): math.prod(sizes) for name, at, sizes in pieces})
    whole = [version for version, elements in needed.items() if sum(found[version].values()) == elements]
    return list(max(whole)) if whole else None


def _fetch(group: ProcessGroup, pieces: list[Piece], requests: list[Any], targets: list[torch.Tensor]) -> None:
    def cut(number: int, offsets: list[int], sizes: list[int]) -> torch.Tensor:
        _, at, values = pieces[number]
        return values[Box(offsets, sizes).slices(Box(at, values.shape))].contiguous()

    sends = [
        (transfer.as_bytes(cut(*request)), rank)
        for rank, of_rank in enumerate(_gather_json(group, requests))
        for holder, *request in of_rank
        if holder == group.rank != rank
    ]
    parts = [
        cut(*request) if holder == group.rank else torch.empty(target.shape, dtype=target.dtype, device="cpu")
        for (holder, *request), target in zip(requests, targets)
    ]
    coming = [(transfer.as_bytes(part), holder) for (holder, *_), part in zip(requests, parts) if holder != group.rank]
    group.exchange(sends, coming)
    for target, part in zip(targets, parts):
        target.copy_(part)


def _gather_json(group: ProcessGroup, value: object) -> list[Any]:
    return [json.loads(data) for data in group.gather_bytes(json.dumps(value).encode())]
