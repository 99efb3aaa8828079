"""Writes and reads the agent's memory files. Each holds one tree, as torch.save writes it, or nothing."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import sys
import zipfile
import zlib
from pathlib import Path

import torch

from elasticjob.checkpoint_folder import CheckpointError
from elasticjob.hooks import memory_limit
from elasticjob.training.agent_link import agent_link
from elasticjob.training.checkpoint.state import Tree, read_tree, tensors_of

_ORIGIN = "elasticjob_origin"
_runs = 0  # a script may train several models, one after the other


class NotHandedOver(Exception):
    """Its text says why."""


def begin_run() -> None:
    global _runs
    _runs += 1
    _code_digest()


def _origin() -> list[int]:
    assignment = agent_link().orders.assignment
    return [_code_digest(), _runs, assignment.round if assignment else 0]


@functools.cache
def _code_digest() -> int:
    """Of the main script, as it was at the first call."""
    with contextlib.suppress(OSError):
        return zlib.crc32(Path(getattr(sys.modules["__main__"], "__file__", sys.argv[0])).read_bytes()) >> 1
    return 0


def size_of(tree: Tree) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_of(tree).values() if not tensor.is_meta)


def why_no_room(size: int) -> str:
    numbers = memory_limit.limit_and_use()
    return memory_limit.why_no_room_for_copy(*numbers, size) if numbers else ""


def write(path: str, tree: Tree, replace: bool = False) -> bool:
    """A pod's processes share a file, and the first one to come fills it. One that is killed leaves no archive."""
    with Path(path).open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if zipfile.is_zipfile(file) and not replace:
            return False
        file.seek(0)
        file.truncate()
        if why := why_no_room(size_of(tree)):
            raise NotHandedOver(why)
        torch.save({**tree, _ORIGIN: _origin()}, file)
        return True


def read(path: str) -> Tree | None:
    """Its tensors are views of the file, so copy them before it is cleared."""
    try:
        if not Path(path).stat().st_size:
            return None
        with Path(path).open("rb") as file:
            tree = read_tree(file, mapped_from=path)
    except (OSError, CheckpointError) as error:
        raise NotHandedOver(f"the state in memory could not be read: {error}") from error
    (code, run, written_in), (own_code, own_run, own_round) = tree.pop(_ORIGIN), _origin()
    if written_in == own_round:  # by an earlier program or run of the same command
        return None
    if code != own_code:
        raise NotHandedOver("the script has changed since the last round")
    if run != own_run:
        raise NotHandedOver("the script trains several times, and the state in memory is from a later training")
    return tree


def clear(*paths: str) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.truncate(path, 0)
