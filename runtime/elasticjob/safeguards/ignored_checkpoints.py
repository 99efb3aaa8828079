"""Notices a restarted script that ignores its own checkpoint, and copies that before the script can overwrite it."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from elasticjob.checkpoint_folder import KEPT_FOLDER, cause_of
from elasticjob.hooks.imports import after_import
from elasticjob.protocol.settings import variable
from elasticjob.protocol.summaries import Start
from elasticjob.upstream.patches import after_each_call

_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|safetensors|bin|distcp|tar|pkl|npz)$|^(checkpoint|ckpt|snapshot)[^.]*$")
_OF_TORCH = (".pt", ".pth", ".ckpt", ".tar")
_FILES_SCANNED, _FILES_WATCHED = 2000, 256
_ONE_SAVE_SECONDS = 60.0
_MOST_COPIES = 5
_IN_OPEN = 0x20


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted((name for name in folders if name != KEPT_FOLDER and name[0] != "."), reverse=True)
        yield from (Path(parent, name) for name in names)


def _watch_opens(paths: list[Path]) -> int:
    """The kernel also sees the reads of native code, such as safetensors."""
    c = ctypes.CDLL(None, use_errno=True)
    descriptor: int = c.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    if descriptor < 0 or any(c.inotify_add_watch(descriptor, os.fsencode(path), _IN_OPEN) < 0 for path in paths):
        raise OSError(ctypes.get_errno(), "cannot watch the checkpoints")
    return descriptor


def watch(env: Mapping[str, str]) -> Callable[[bool], Start]:
    """Call it before the script runs, and its result before the first step. Only rank 0 of a later round looks."""
    folder, restarts = env.get(variable("checkpoint_dir")), int(env.get("TORCHELASTIC_RESTART_COUNT", 0))
    if folder and restarts and env.get("RANK") == "0":
        with contextlib.suppress(OSError):
            return _Checkpoints(Path(folder), restarts + 1).conclude
    return Start


class _Checkpoints:
    def __init__(self, folder: Path, round_number: int) -> None:
        self._folder, self._round = folder, round_number
        paths = [path for path in itertools.islice(_files(folder), _FILES_SCANNED) if _CHECKPOINT.search(path.name)]
        self._saves = sorted(((path.stat().st_mtime, path) for path in paths), reverse=True)[:_FILES_WATCHED]
        self._opens = _watch_opens([path for _, path in self._saves]) if self._saves else None
        self._may_have_read = not (self._saves and self._saves[0][1].suffix in _OF_TORCH)
        # The kernel also reports the opens of other ranks on this node, which may have been given other arguments.
        after_import("torch", self._watch_loads)

    def _watch_loads(self, torch: object) -> None:
        after_each_call(torch, "load", self._on_load)

    def _on_load(self, *args: object, **kwargs: object) -> None:
        self._may_have_read = True

    def conclude(self, has_loaded: bool) -> Start:
        if self._opens is None:
            return Start(has_loaded)
        with os.fdopen(self._opens, "rb", buffering=0) as events:
            if has_loaded or (self._may_have_read and events.read(4096)):
                return Start(True)
        try:
            return Start(False, ignored=str(self._saves[0][1]), copy=str(self._set_aside()))
        except OSError as error:
            return Start(False, ignored=str(self._saves[0][1]), why_no_copy=cause_of(error))

    def _set_aside(self) -> Path:
        """A link would not do, because torch.save writes into the file that is there."""
        kept, (newest_at, newest) = self._folder / KEPT_FOLDER, self._saves[0]
        if newest.parent == self._folder:
            paths = [
                path for at, path in self._saves if path.parent == newest.parent if at > newest_at - _ONE_SAVE_SECONDS
            ]
        else:
            paths = list(_files(newest.parent))
        if len(list(kept.glob("round-*"))) >= _MOST_COPIES:
            raise OSError(0, f"{kept} holds {_MOST_COPIES} copies already")
        if 2 * sum(path.stat().st_size for path in paths) > shutil.disk_usage(self._folder).free:
            raise OSError(0, "it would take more than half of the volume's free space")
        partial = kept / ".partial"
        shutil.rmtree(partial, ignore_errors=True)
        for path in paths:
            (copy := partial / path.relative_to(self._folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy)
        return partial.rename(kept / f"round-{self._round}")
