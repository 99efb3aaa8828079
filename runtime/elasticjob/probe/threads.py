"""Looks at another thread of the training process, without any risk to that process."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import signal
import sys
from collections.abc import Iterator
from types import FrameType

from elasticjob.protocol import channel


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Python 3.11 can deadlock if it collects garbage while it lists the frames."""
    if must_pause := sys.version_info[:2] == (3, 11) and gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if must_pause:
            gc.enable()


def frame_of(thread: int) -> FrameType | None:
    with _without_collecting():
        return sys._current_frames().get(thread)


def all_frames() -> list[FrameType]:
    with _without_collecting():
        return list(sys._current_frames().values())


def dump_main_thread_on_signal(descriptor: int) -> None:
    """faulthandler needs no GIL, so it also shows a thread that is blocked in C code.

    Linux gives the signal to the main thread. To dump the others too would crash the process if one of them is running.
    """
    signal.signal(channel.STACK_SIGNAL, signal.SIG_IGN)  # what faulthandler puts back at exit
    faulthandler.register(channel.STACK_SIGNAL, descriptor, all_threads=False)


def dump_on_crash(descriptor: int) -> None:
    """The stack of the thread that has crashed. The script's own use of faulthandler comes first."""
    if not faulthandler.is_enabled():
        faulthandler.enable(descriptor, all_threads=False)
