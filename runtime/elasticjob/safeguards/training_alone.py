"""Stops a process that trains apart from the rest of its job.

Nothing else would: each pod logs a falling loss and exits 0, having trained a model of its own.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Container, Mapping
from types import ModuleType

from elasticjob.hooks.imports import OPTIMIZER_MODULE
from elasticjob.hooks.installed import callers, module_of
from elasticjob.protocol.channel import UNLAUNCHED_VARIABLE
from elasticjob.protocol.reasons import LIGHTNING_SETTINGS, Reason, with_reason
from elasticjob.upstream import pytorch

ALLOW_VARIABLE = "ELASTICJOB_TRAIN_ALONE"
_LOOPBACK = ("localhost", "127.0.", "::1", "0.0.0.0")
_FRAMEWORKS = ("lightning", "pytorch_lightning", "lightning_fabric", "accelerate")
_SET_UP_SECONDS = 120.0  # for which a process may take steps before it forms its group

_store_addresses: list[str] = []
_sees_stores = True


class LoneWorldError(RuntimeError):
    pass


def why_alone(env: Mapping[str, str], modules: Container[str], in_group: bool, stores: list[str]) -> str:
    """Why, and what to change. `stores` are the addresses that the process has used for groups or RPC."""
    if env.get(ALLOW_VARIABLE):
        return ""
    if UNLAUNCHED_VARIABLE in env:
        return "no launcher started this script. Set launcher: Operator, or start it with torchrun"
    # The library may let a new process run before its round begins.
    if "TORCHELASTIC_RUN_ID" not in env or "elasticjob.training.run" in modules:
        return ""
    if stores and env.get("GROUP_RANK", "0") != "0" and all(address.startswith(_LOOPBACK) for address in stores):
        return (
            f"its process group connects to {stores[0]}, which no other pod can reach. Use the MASTER_ADDR and "
            "MASTER_PORT in its environment. With mp.spawn, set nprocPerNode: 1, and give process i of n the rank "
            "RANK * n + i in a world of WORLD_SIZE * n"
        )
    if in_group or stores or env.get("WORLD_SIZE", "1") == "1":
        return ""
    if "lightning" in modules or "pytorch_lightning" in modules:
        return f"Lightning chose a single device. {LIGHTNING_SETTINGS}"
    if "accelerate" in modules:
        return "accelerate formed no process group. On CPUs, set ACCELERATE_USE_CPU=true, or use_cpu for Trainer"
    if env.get("ELASTICJOB_LAUNCHER") == "Operator":
        return "it has joined no process group. Call init_process_group, and wrap the model in DistributedDataParallel"
    return ""


def watch_stores(module: ModuleType) -> None:
    global _sees_stores
    feature = "stopping a process that trains alone"
    _sees_stores = pytorch.before_each_store(module, feature, lambda address, *_: _store_addresses.append(address))


def watch_optimizers(module: ModuleType) -> None:
    pytorch.after_first_optimizer_step(module, _check)


def _why() -> str:
    distributed = sys.modules["torch.distributed"]
    in_group = distributed.is_available() and distributed.is_initialized()
    return why_alone(os.environ, sys.modules, in_group, _store_addresses) if _sees_stores else ""


def _check() -> None:
    """A script may fit something small before it forms its group. A framework that steps has already chosen."""
    if not _why():
        return
    is_in_framework = any(module_of(frame).partition(".")[0] in _FRAMEWORKS for frame in callers(sys._getframe()))
    if is_in_framework or _store_addresses or UNLAUNCHED_VARIABLE in os.environ:
        _stop_if_alone()
    later = threading.Timer(
        _SET_UP_SECONDS, pytorch.after_first_optimizer_step, (sys.modules[OPTIMIZER_MODULE], _stop_if_alone)
    )
    later.daemon = True
    later.start()
    atexit.register(_check_at_exit, os.getpid())


def _stop_if_alone() -> None:
    if why := _why():
        raise with_reason(LoneWorldError(f"this process trains alone: {why}"), Reason.LONE_WORLD)


def _check_at_exit(pid: int) -> None:
    """An error in an exit handler does not change the exit code."""
    if os.getpid() != pid or hasattr(sys, "last_value"):  # the script's own error says more
        return
    try:
        _stop_if_alone()
    except LoneWorldError as error:
        sys.excepthook(LoneWorldError, error, error.__traceback__)
        sys.stdout.flush()
        os._exit(1)
