"""Finds the checkpoints that a script or its framework has written, and sets one aside."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from elasticjob.checkpoint_folder import KEPT_FOLDER

ONE_SAVE_SECONDS = 60.0  # between the first and the last of its files
_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|safetensors|bin|distcp|tar|pkl|npz)$|^(checkpoint|ckpt|snapshot)[^.]*$")
_FILES_SCANNED = 2000
_MOST_COPIES = 5


def files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted((name for name in folders if name != KEPT_FOLDER and name[0] != "."), reverse=True)
        yield from (Path(parent, name) for name in names)


def newest_first(folder: Path) -> list[tuple[float, Path]]:
    """The files that look like parts of checkpoints, each with the time of its last change."""
    paths = [path for path in itertools.islice(files_in(folder), _FILES_SCANNED) if _CHECKPOINT.search(path.name)]
    return sorted(((path.stat().st_mtime, path) for path in paths), reverse=True)


def set_aside(
    folder: Path, paths: Sequence[Path], kind: str, number: int, copy: Callable[[Path, Path], object] = shutil.copy2
) -> Path:
    """Returns the new folder, which has the layout of `folder`. Raises OSError."""
    kept = folder / KEPT_FOLDER
    if len(list(kept.glob(f"{kind}-*"))) >= _MOST_COPIES:
        raise OSError(0, f"{kept} holds {_MOST_COPIES} copies already")
    if 2 * sum(path.stat().st_size for path in paths) > shutil.disk_usage(folder).free:
        raise OSError(0, "it would take more than half of the volume's free space")
    partial = kept / ".partial"
    shutil.rmtree(partial, ignore_errors=True)
    for path in paths:
        (target := partial / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        copy(path, target)
    return partial.rename(kept / f"{kind}-{number}")
