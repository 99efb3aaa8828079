"""Hooks torch as it is imported. Runs at the start of every Python in the pod, so it imports little."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec

from elasticjob import channel

LAUNCHER_MODULE = "torch.distributed.launcher.api"
OPTIMIZER_MODULE = "torch.optim.optimizer"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from types import ModuleType


class _AfterImport:
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._name else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module: ModuleType) -> None:
            execute(module)
            self._action(module)

        spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


def _take_over_launcher(module: ModuleType) -> None:
    from elasticjob.agent import launcher

    launcher.take_over(module)


def install(sitecustomize: str) -> None:
    if "ELASTICJOB_POD" in os.environ:
        after_import(LAUNCHER_MODULE, _take_over_launcher)
    if os.getpid() == 1:
        import signal

        # A container's first process ignores SIGTERM unless it handles it, which torchrun does only once it trains.
        signal.signal(signal.SIGTERM, lambda number, frame: os._exit(128 + number))
    agent = channel.claim(channel.FORK_SERVER_VARIABLE)
    try:
        _run_shadowed_sitecustomize(sitecustomize)
    finally:
        _start_training_process(agent)


def _start_training_process(agent: int | None) -> None:
    preloaded = None
    if agent is not None:
        from elasticjob.warm import server

        preloaded = server.serve(agent)
    if (descriptor := channel.claim(channel.PROBE_VARIABLE)) is not None:
        from elasticjob.agent.probe import Probe

        probe = Probe(descriptor)
        after_import(OPTIMIZER_MODULE, probe.watch_optimizers)
        if preloaded:
            preloaded.guard_environment(probe.ask_for_cold_start)


def _run_shadowed_sitecustomize(ours: str) -> None:
    others = [entry for entry in sys.path if not (entry and ours.startswith(entry + os.sep))]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
