"""Runs inside a training process, and tells the agent what cannot be seen from outside.

It adds nothing to a training step: its thread sleeps until the agent asks a question.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import faulthandler
import json
import os
import signal
import sys
import time
import traceback
from types import TracebackType

from elasticjob import torch_internals
from elasticjob.text import last_lines, shorten

STACK_SIGNAL = signal.SIGRTMAX - 3
_BUSY_SECONDS = 0.02  # of CPU time between two questions; a loop that polls and sleeps uses less


def start(channel: str) -> None:
    """`channel` is a descriptor and its inode. A program between the agent and us may have closed or reused it."""
    descriptor, inode = map(int, channel.split(":"))
    with contextlib.suppress(OSError):
        if os.fstat(descriptor).st_ino == inode:
            _Probe(descriptor).install()


class _Probe:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._pid = os.getpid()
        self._main_thread = _thread.get_ident()
        self._next_excepthook = sys.excepthook
        self._in_torch = _thread.allocate_lock()

    def install(self) -> None:
        os.set_inheritable(self._descriptor, False)
        # faulthandler needs no GIL, so it also shows a thread that is blocked in C code.
        faulthandler.register(STACK_SIGNAL, self._descriptor, all_threads=True)
        sys.excepthook = self._on_uncaught
        atexit.register(self._on_exit)
        _thread.start_new_thread(self._answer_questions, ())
        self._send(pid=self._pid)

    def _send(self, **report: object) -> None:
        if os.getpid() == self._pid:  # not from a forked child
            with contextlib.suppress(OSError):
                os.write(self._descriptor, json.dumps(report).encode() + b"\n")

    def _on_uncaught(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        at = time.monotonic()
        text = "".join(shorten(part, 1200) for part in traceback.format_exception(kind, error, trace)[-40:])
        self._send(raised=last_lines(text), at=at)
        self._next_excepthook(kind, error, trace)

    def _on_exit(self) -> None:
        if os.getpid() == self._pid:
            self._in_torch.acquire(timeout=1)  # a thread inside torch would abort the interpreter's shutdown
            self._send(trained=torch_internals.has_built_a_graph())

    def _answer_questions(self) -> None:
        cpu_clock = time.pthread_getcpuclockid(self._main_thread)
        collectives, place, cpu = 0, self._place(), 0.0
        with contextlib.suppress(OSError):
            while os.read(self._descriptor, 64):
                before = collectives, place, cpu
                with self._in_torch:
                    collectives = torch_internals.collectives_started()
                place, cpu = self._place(), time.clock_gettime(cpu_clock)
                if collectives != before[0] or (place != before[1] and cpu - before[2] > _BUSY_SECONDS):
                    self._send(progress=True)

    def _place(self) -> list[tuple[int, int]]:
        frame = sys._current_frames().get(self._main_thread)
        return [(id(outer.f_code), outer.f_lasti) for outer, _ in traceback.walk_stack(frame)] if frame else []
