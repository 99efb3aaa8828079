"""Tells a main thread that is busy with Python code from one that polls, sleeps or is stuck in a call."""

from __future__ import annotations

import ctypes
import time

_BUSY_SECONDS = 0.02  # of CPU time between two checks; a loop that polls and sleeps uses less


class BusyThread:
    """In samples of its stack, a hot loop looks stuck.

    But the interpreter makes a pending call between two of that thread's bytecodes. Ours posts a semaphore, in C.
    """

    def __init__(self, main_thread: int) -> None:
        self._c = ctypes.pythonapi
        self._semaphore = (ctypes.c_long * 16)()
        self._c.sem_init(self._semaphore, 0, 1)
        self._clock = time.pthread_getcpuclockid(main_thread)
        self._cpu = 0.0

    def has_computed(self) -> bool:
        """Since the last call."""
        before, self._cpu = self._cpu, time.clock_gettime(self._clock)
        has_run: bool = self._c.sem_trywait(self._semaphore) == 0
        if has_run and self._c.Py_AddPendingCall(self._c.sem_post, self._semaphore) != 0:
            self._c.sem_post(self._semaphore)  # the interpreter's queue is full, so try again next time
        return has_run and self._cpu - before > _BUSY_SECONDS
