"""In a forked process: checks that the script does what the fork server assumed when it imported ahead."""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Sequence
from types import FrameType, ModuleType
from typing import Any

from elasticjob.fork_server.preload import READ_WITH_TORCH, Preloaded
from elasticjob.hooks import environment
from elasticjob.hooks.imports import OPTIMIZER_MODULE, after_import
from elasticjob.hooks.installed import callers, is_installed, module_of
from elasticjob.upstream import pytorch


class PreloadGuard:
    def __init__(self, preloaded: Preloaded, start_again: Callable[[str, Sequence[str]], None]) -> None:
        """`start_again` gets the reason, and the modules to leave out next time. With none, the start must be cold."""
        self._preloaded, self._start_again = preloaded, start_again
        self._at_start = os.environ.copy()
        self._unset = dict(preloaded.assumed)
        self._unused = set(preloaded.direct)
        self._real_import = builtins.__import__
        environment.before_each_change(self._check_change)
        if self._unused:
            builtins.__import__ = self._import
        if self._unused or self._unset:
            # Checks before any gradient reaches another rank, which could save a result that depends on it.
            after_import(OPTIMIZER_MODULE, lambda module: pytorch.before_first_backward(self._check_start))

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if self._unused and not level and not is_installed(str((globals or {}).get("__name__"))):
            parts = name.split(".")
            self._unused -= {".".join(parts[: depth + 1]) for depth in range(len(parts))}
            self._unused -= {f"{name}.{item}" for item in fromlist or ()}
            if not self._unused:
                self._restore_import()
        return self._real_import(name, globals, locals, fromlist, level)

    def _restore_import(self) -> None:
        if builtins.__import__ == self._import:
            builtins.__import__ = self._real_import

    def _check_start(self) -> None:
        self._restore_import()
        for name, value in self._unset.items():
            if os.environ.get(name) != value:
                self._start_again(f"the script sets {name} differently in each round, before an import", ())
        if self._unused:
            self._start_again("the script does not import it in every round", sorted(self._unused))

    def _check_change(self, name: str, value: str | None, frame: FrameType) -> None:
        if name in self._unset and self._unset[name] == value:
            del self._unset[name]
        if name in self._preloaded.learned_variables or value == self._at_start.get(name):
            return
        with_torch = READ_WITH_TORCH.fullmatch(name) and "torch" in self._preloaded.packages
        reader = "torch" if with_torch else self._preloaded.readers.get(name)
        if reader and not self._has_imported(frame, reader):
            why = f"the script sets {name}, which {reader} reads as it is imported. Set it in the pod's env"
            self._start_again(why, ())

    def _has_imported(self, frame: FrameType, module: str) -> bool:
        """Whether the caller has already imported the module. Then a cold process would ignore the change too."""
        if module_of(frame).partition(".")[0] in self._preloaded.packages:
            return True
        if is_installed(module_of(frame)):  # a library that is built on the reader, such as accelerate on torch
            return any(_refers_to(caller, module.partition(".")[0]) for caller in callers(frame))
        return _refers_to(frame, module)


def _refers_to(frame: FrameType, module: str) -> bool:
    named = [value for value in list(frame.f_globals.values()) if isinstance(value, (ModuleType, type))]
    origins = (value.__name__ if isinstance(value, ModuleType) else value.__module__ for value in named)
    return any(f"{origin}.".startswith(f"{module}.") for origin in origins)
