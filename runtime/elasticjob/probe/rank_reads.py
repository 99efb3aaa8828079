"""Notices a script that reads its rank before its loop. It would keep the old value if it were resized in place."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType, ModuleType

from elasticjob.hooks import environment
from elasticjob.hooks.imports import OPTIMIZER_MODULE, STORES_MODULE, after_import
from elasticjob.hooks.installed import callers, is_in_installed_import, module_of
from elasticjob.upstream import pytorch

_FEATURE = "resizing in place"
_UNSEEN = "its rank, for all that ElasticJob can see on this release of torch,"
_HARMLESS_CALLS = ("init_process_group", "barrier", "get_backend")
_HARMLESS_CALLERS = ("torch.nn.parallel.distributed", "elasticjob")

names: list[str] = []  # of the variables that it has read, and of the functions that it has called
_stops: list[Callable[[], None]] = []


def watch() -> None:
    _stops.append(environment.before_each_read(_note))
    after_import(STORES_MODULE, _watch_groups)
    after_import(OPTIMIZER_MODULE, lambda module: pytorch.after_first_optimizer_step(module, stop))


def is_watching() -> bool:
    return bool(_stops)


def stop() -> None:
    """Call it before training begins, because torch.compile needs the real os.environ."""
    while _stops:
        _stops.pop()()


def _watch_groups(module: ModuleType) -> None:
    if not pytorch.before_each_store(module, _FEATURE, _on_group):
        names.append(_UNSEEN)


def _on_group(address: str, port: int, rank: int) -> None:
    """A script that has made its own group is watched further only if it has imported the library."""
    frames = callers(sys._getframe())
    if "elasticjob.training" not in sys.modules and not any("elasticjob" in frame.f_globals for frame in frames):
        stop()
    elif len(_stops) == 1 and not pytorch.can_replace_own_group(_FEATURE):
        names.append(_UNSEEN)
    elif len(_stops) == 1:
        _stops.append(pytorch.before_each_use_of_the_group(_note_call))


def _note(name: str, frame: FrameType) -> None:
    if name in names or not environment.OF_ONE_ROUND.fullmatch(name):
        return
    # What a library reads as it is imported is left out, since a warm process would not see that read.
    if module_of(frame).partition(".")[0] not in ("torch", "elasticjob") and not is_in_installed_import(frame):
        names.append(name)


def _note_call(function: str, caller: FrameType) -> None:
    module = module_of(caller)
    name = "its rank in a DistributedSampler" if module == "torch.utils.data.distributed" else f"dist.{function}()"
    if name not in names and function not in _HARMLESS_CALLS and not module.startswith(_HARMLESS_CALLERS):
        names.append(name)
