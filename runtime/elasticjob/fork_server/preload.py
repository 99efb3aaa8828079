"""Imports modules before the script runs, and detects imports that would behave differently in the script."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import re
import sys
import threading
from collections.abc import Callable, Collection
from types import FrameType

from elasticjob.hooks import environment, generators
from elasticjob.hooks.installed import module_of, own_packages
from elasticjob.protocol.messages import Import
from elasticjob.upstream import pytorch

# Variables that compiled code reads when torch or NumPy is loaded. We cannot observe those reads.
READ_WITH_TORCH = re.compile(
    r"(G?OMP|MKL|OPENBLAS|BLIS)_\w+|KMP_(AFFINITY|BLOCKTIME)|ATEN_CPU_CAPABILITY"
    r"|TORCH_(CPP_LOG_LEVEL|DISTRIBUTED_DEBUG)|PYTORCH_(CUDA_)?ALLOC_CONF"
)
# Lightning and torchmetrics store the rank when they are imported, in one place each. A fork corrects it.
_RANK_NOTED_IN = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


class Unsuitable(Exception):
    """The module cannot be preloaded, and the process that tried must not be used."""


class Preloaded:
    def __init__(self) -> None:
        self.readers: dict[str, str] = {}  # for each variable, the first module whose import read it
        self.packages: set[str] = set()
        self.direct: set[str] = set()  # the modules that the script is expected to import by name
        self.script_values: dict[str, str | None] = {}  # what the script has set by now; None for a hidden value
        self.assumed: dict[str, str] = {}  # those of them that a module has read
        self.learned_variables: Collection[str] = ()
        self._seeds = generators.SeedWatch()

    def set_variables(self, values: dict[str, str | None]) -> None:
        """Sets what the script sets between two imports."""
        self.script_values.update(values)
        os.environ.update({name: value for name, value in values.items() if value is not None})

    def add(self, entry: Import, own: Collection[str] | None) -> None:
        """`own` names the user's own modules, which must stay out. It is None for a module that the user has listed."""
        if entry.direct:
            self.direct.add(entry.module)
        if entry.module in sys.modules:
            return
        before, own_before = set(sys.modules), own_packages()
        threads, sockets, states = _threads(), _sockets(), generators.states()
        read = _import(entry.module)
        packages = {module for module in sys.modules.keys() - before if "." not in module}
        if packages & {"torch", "numpy"}:
            read.update(filter(READ_WITH_TORCH.fullmatch, self.script_values))
        if own is not None and (theirs := sorted((own_packages() - own_before) | packages.intersection(own))):
            raise Unsuitable(f"it imports {theirs[0]}, and the script has a module of its own by that name")
        if varying := sorted(name for name in read if environment.OF_ONE_ROUND.fullmatch(name) or name == "LOCAL_RANK"):
            raise Unsuitable(f"it reads {varying[0]} as it is imported, which differs from process to process")
        if unknown := sorted(name for name in read if self.script_values.get(name, "") is None):
            raise Unsuitable(f"it reads {unknown[0]} as it is imported, which the script sets. Set it in the pod's env")
        if self._seeds.were_set():
            raise Unsuitable("it seeds random numbers as it is imported")
        if entry.after_seeding and any(generators.states()[name] != state for name, state in states.items()):
            raise Unsuitable("it draws random numbers as it is imported, after the script has seeded them")
        if _threads() > threads and _threads_after_a_fork() > 1:
            raise Unsuitable("it starts threads as it is imported, which a fork would lose")
        if _sockets() > sockets:
            raise Unsuitable("it opens a socket as it is imported, which all forked processes would share")
        if _has_started_cuda():
            raise Unsuitable("it starts CUDA as it is imported, which a forked process could not use")
        self.assumed.update((name, value) for name, value in self.script_values.items() if value and name in read)
        self.readers = {**dict.fromkeys(read, entry.module), **self.readers}
        self.packages |= packages


def _import(module: str) -> set[str]:
    """Returns the variables that it read."""
    read: set[str] = set()

    def note(name: str, frame: FrameType) -> None:
        if module_of(frame) not in _RANK_NOTED_IN:
            read.add(name)

    # Many modules call torch.cuda.is_available(), which starts the driver unless this makes it ask NVML.
    was_set = _NVML_CHECK in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    stop = environment.before_each_read(note)
    try:
        importlib.import_module(module)
    except (Exception, SystemExit) as error:
        raise Unsuitable(f"importing it fails with {type(error).__name__}: {error}") from error
    finally:
        stop()
        if not was_set:
            del os.environ[_NVML_CHECK]
    return read


def _has_started_cuda() -> bool:
    """torch knows only of its own calls. The driver refuses to count its devices until some library has started it."""
    with contextlib.suppress(OSError):
        if ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD).cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:
            return True
    return pytorch.has_cuda() and _is_true_in_a_fork(pytorch.parent_started_cuda)


def _is_true_in_a_fork(condition: Callable[[], bool]) -> bool:
    pid = os.fork()
    if pid == 0:
        os._exit(condition())
    return os.waitpid(pid, 0)[1] != 0


def _threads() -> int:
    """jemalloc names its thread, and restarts it after a fork."""
    names = []
    for task in os.scandir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"{task.path}/comm") as name:  # noqa: PTH123
            names.append(name.read())
    return max(threading.active_count(), sum(not name.startswith("jemalloc") for name in names))


def _threads_after_a_fork() -> int:
    """Thread pools that support forking, such as OpenBLAS's, stop their threads at a fork."""
    _is_true_in_a_fork(lambda: False)
    return _threads()


def _sockets() -> int:
    targets = []
    for descriptor in os.scandir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            targets.append(os.readlink(descriptor.path))  # noqa: PTH115
    return sum(target.startswith("socket:") for target in targets)


def reset_after_fork() -> None:
    """Gives a forked process its own random seeds and its own rank."""
    generators.reseed()
    for module in _RANK_NOTED_IN.keys() & sys.modules.keys():
        sys.modules[module].rank_zero_only.rank = int(os.environ[_RANK_NOTED_IN[module]])
