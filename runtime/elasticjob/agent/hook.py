"""Hooks torch's launcher as it is imported. Runs at the start of every Python in the pod, so it imports little."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec

LAUNCHER_MODULE = "torch.distributed.launcher.api"
PROBE_VARIABLE = "ELASTICJOB_PROBE"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType


class _LauncherFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == LAUNCHER_MODULE else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module: ModuleType) -> None:
            execute(module)
            from elasticjob.agent import launcher

            launcher.take_over(module)

        spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


def install() -> None:
    # Popped, so that only the first Python of a training process reports, and none of its children.
    channel = os.environ.pop(PROBE_VARIABLE, None)
    if channel:
        from elasticjob.agent import probe

        probe.start(channel)
    if "ELASTICJOB_POD" in os.environ:
        sys.meta_path.insert(0, _LauncherFinder())
    if os.getpid() == 1:
        import signal

        # A container's first process ignores SIGTERM unless it handles it, which torchrun does only once it trains.
        signal.signal(signal.SIGTERM, lambda number, frame: os._exit(128 + number))


def run_shadowed_sitecustomize(ours: str) -> None:
    others = [entry for entry in sys.path if not (entry and ours.startswith(entry + os.sep))]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
