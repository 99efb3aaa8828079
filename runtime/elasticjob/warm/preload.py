"""Imports modules ahead of the script, and finds out what would make that differ from the script importing them."""

from __future__ import annotations

import contextlib
import importlib
import os
import random
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

from elasticjob import torch_internals

# What compiled code reads as torch is loaded, where we cannot see it.
_READ_WITH_TORCH = re.compile(
    r"(G?OMP|MKL|OPENBLAS|BLIS)_\w+|KMP_(AFFINITY|BLOCKTIME)|ATEN_CPU_CAPABILITY"
    r"|TORCH_(CPP_LOG_LEVEL|DISTRIBUTED_DEBUG)|PYTORCH_(CUDA_)?ALLOC_CONF"
)
_OF_ONE_PROCESS = re.compile(r"((LOCAL|GROUP|ROLE)_)?RANK|((GROUP|ROLE)_)?WORLD_SIZE|MASTER_(ADDR|PORT)")
# Lightning and torchmetrics note the rank as they are imported, in one place each, which a fork puts right.
_RANK_NOTED_IN = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


class Unsuitable(Exception):
    """The module cannot be imported ahead, and the process that tried is spoiled."""


class Preloaded:
    def __init__(self) -> None:
        self._readers: dict[str, str] = {}  # for each variable, the first module whose import read it
        self._packages: set[str] = set()

    def add(self, name: str) -> None:
        before, threads = set(sys.modules), _threads_after_a_fork()
        seeds = _Seeds() if name != "torch" else None
        try:
            with _recording_reads() as read, _without_starting_cuda():
                importlib.import_module(name)
        except (Exception, SystemExit) as error:
            raise Unsuitable(f"importing it fails with {type(error).__name__}: {error}") from error
        if varying := sorted(filter(_OF_ONE_PROCESS.fullmatch, read)):
            raise Unsuitable(f"it reads {varying[0]} as it is imported, which differs from process to process")
        if seeds and seeds.were_set():
            raise Unsuitable("it seeds random numbers as it is imported")
        if _threads_after_a_fork() > threads:
            raise Unsuitable("it starts threads as it is imported, which a fork would lose")
        if _holds_in_a_fork(torch_internals.cuda_is_spoiled):
            raise Unsuitable("it starts CUDA as it is imported, which a forked process could not use")
        self._readers = {**dict.fromkeys(read, name), **self._readers}
        self._packages |= {module for module in sys.modules.keys() - before if "." not in module}

    def guard_environment(self, on_too_late: Callable[[str], None]) -> None:
        """In a forked process: tells when the script changes a variable for a module that it has yet to import."""

        def check(key: bytes, value: bytes | None, frame: FrameType) -> None:
            name = os.fsdecode(key)
            reader = "torch" if _READ_WITH_TORCH.fullmatch(name) else self._readers.get(name)
            if reader and os.environb.get(key) != value and not self._has_imported(_user_of_os(frame), reader):
                on_too_late(f"the script sets {name}, which {reader} reads as it is imported. Set it in the pod's env")

        def putenv(key: Any, value: Any) -> None:
            check(os.fsencode(key), os.fsencode(value), sys._getframe(1))
            real_putenv(key, value)

        def unsetenv(key: Any) -> None:
            check(os.fsencode(key), None, sys._getframe(1))
            real_unsetenv(key)

        real_putenv, real_unsetenv = os.putenv, os.unsetenv
        vars(os).update(putenv=putenv, unsetenv=unsetenv)  # os.environ calls these

    def _has_imported(self, frame: FrameType, module: str) -> bool:
        """If so, the change comes too late in a cold process as well."""
        if str(frame.f_globals.get("__name__")).partition(".")[0] in self._packages:
            return True
        named = [value for value in list(frame.f_globals.values()) if isinstance(value, (ModuleType, type))]
        origins = (value.__name__ if isinstance(value, ModuleType) else value.__module__ for value in named)
        return any(f"{origin}.".startswith(f"{module}.") for origin in origins)


def _user_of_os(frame: FrameType) -> FrameType:
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return frame


@contextlib.contextmanager
def _recording_reads() -> Iterator[set[str]]:
    read: set[str] = set()
    kind: Any = type(os.environ)
    get = kind.__getitem__

    def record(environ: object, key: str) -> object:
        caller = sys._getframe(1)
        copies_all = caller.f_code.co_name in ("copy", "__iter__")
        if not copies_all and _user_of_os(caller).f_globals.get("__name__") not in _RANK_NOTED_IN:
            read.add(os.fsdecode(key))
        return get(environ, key)

    kind.__getitem__ = record
    try:
        yield read
    finally:
        kind.__getitem__ = get


@contextlib.contextmanager
def _without_starting_cuda() -> Iterator[None]:
    """Many modules call torch.cuda.is_available(), which starts the driver unless it is told to ask NVML."""
    ours = _NVML_CHECK not in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    try:
        yield
    finally:
        if ours:
            del os.environ[_NVML_CHECK]


def _holds_in_a_fork(condition: Callable[[], bool]) -> bool:
    pid = os.fork()
    if pid == 0:
        os._exit(condition())
    return os.waitpid(pid, 0)[1] != 0


def _threads_after_a_fork() -> int:
    """Pools that can survive a fork, such as OpenBLAS's, close for it. jemalloc names its thread, and restarts it."""
    _holds_in_a_fork(lambda: False)
    names = []
    for task in os.scandir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"{task.path}/comm") as name:  # noqa: PTH123
            names.append(name.read())
    return max(threading.active_count(), sum(not name.startswith("jemalloc") for name in names))


class _Seeds:
    """Tells seeding, which a fork must not undo, from drawing a few numbers, which many libraries do."""

    def __init__(self) -> None:
        self._torch, self._twisters = sys.modules["torch"].initial_seed(), self._twister_keys()

    @staticmethod
    def _twister_keys() -> list[tuple[int, ...]]:
        """Python's and NumPy's global generators are both Mersenne Twisters."""
        keys = [random.getstate()[1][:-1]]
        if "numpy" in sys.modules:
            keys.append(tuple(importlib.import_module("numpy.random").get_state()[1].tolist()))
        return keys

    @staticmethod
    def _leads_to(key: tuple[int, ...], later: tuple[int, ...]) -> bool:
        twister = random.Random()
        twister.setstate((3, (*key, len(key)), None))
        for _ in range(1000):
            if twister.getstate()[1][:-1] == later:
                return True
            twister.getrandbits(32 * len(key))
        return False

    def were_set(self) -> bool:
        drawn = map(self._leads_to, self._twisters, self._twister_keys())
        return sys.modules["torch"].initial_seed() != self._torch or not all(drawn)


def individualize() -> None:
    """After a fork. A cold process gets its seeds from the system, which Python repeats for `random` alone."""
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    for module in _RANK_NOTED_IN.keys() & sys.modules.keys():
        sys.modules[module].rank_zero_only.rank = int(os.environ[_RANK_NOTED_IN[module]])
