"""Notices a restarted script that ignores its own checkpoint, and copies that before the script can overwrite it."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from elasticjob.checkpoint_folder import cause_of
from elasticjob.hooks.imports import after_import
from elasticjob.protocol.settings import variable
from elasticjob.protocol.summaries import Start
from elasticjob.upstream import saved_files
from elasticjob.upstream.patches import after_each_call

_OF_TORCH = (".pt", ".pth", ".ckpt", ".tar")
_FILES_WATCHED = 256
_IN_OPEN = 0x20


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
        self._saves = saved_files.newest_first(folder)[:_FILES_WATCHED]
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
        newest_at, newest = self._saves[0]
        if newest.parent == self._folder:
            since = newest_at - saved_files.ONE_SAVE_SECONDS
            paths = [path for at, path in self._saves if path.parent == newest.parent and at > since]
        else:
            paths = list(saved_files.files_in(newest.parent))
        return saved_files.set_aside(self._folder, paths, "round", self._round)
