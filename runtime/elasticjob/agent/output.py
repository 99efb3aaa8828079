"""Copies a process's output to the pod's log. If ranks share that log, each line begins with its rank."""

from __future__ import annotations

import contextlib
import math
import os
import re
import selectors
import sys
import threading
import time
from collections.abc import Callable, Mapping

PREFIX_VARIABLE = "ELASTICJOB_RANK_PREFIX"
_HOLD_SECONDS = 0.1  # the wait for the rest of a line: an unbuffered print() writes it in pieces
_CHUNK_BYTES = 65536
_REDRAW = re.compile(rb"\r(?=[^\r\n])")


def log(message: str) -> None:
    """For the agent's own lines. They bypass `logging`, which torchrun and the user configure."""
    sys.stderr.write(f"elasticjob: {message}\n")
    sys.stderr.flush()


def wants_prefix(env: Mapping[str, str]) -> bool:
    return env.get("LOCAL_WORLD_SIZE", "1") != "1" and env.get(PREFIX_VARIABLE) != "0"


def write_all(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]


class _SharedLog:
    """Lets one process write at a time, and never continues a line that another process began."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unfinished: tuple[Relay, bytes] | None = None
        self._after_return = False

    def write(self, writer: Relay, descriptor: int, prefix: bytes, data: bytes) -> None:
        body, end = (data[:-1], b"\n") if data.endswith(b"\n") else (data, b"")
        body = _REDRAW.sub(b"\r" + prefix, body).replace(b"\n", b"\n" + prefix)
        with self._lock:
            if self._unfinished != (writer, prefix):
                start = b"\n" + prefix if self._unfinished else prefix
            else:
                start = prefix if self._after_return and data[:1] not in b"\r\n" else b""
            self._unfinished, self._after_return = None if end else (writer, prefix), data.endswith(b"\r")
            write_all(descriptor, start + body + end)

    def end_line(self, writer: Relay, descriptor: int) -> None:
        with self._lock:
            if self._unfinished and self._unfinished[0] is writer:
                self._unfinished = None
                write_all(descriptor, b"\n")


_logs: dict[tuple[int, int], _SharedLog] = {}  # by file, since both streams may lead to one


class Relay:
    """The process writes to `inlet`, which the caller closes once the process has started."""

    def __init__(
        self, destination: int, prefix: Callable[[], bytes] | None, on_data: Callable[[bytes], None] | None = None
    ) -> None:
        self._destination, self._prefix, self._on_data = os.dup(destination), prefix, on_data
        self._outlet, self.inlet = os.pipe()
        self._moved_at = -math.inf
        file = os.fstat(destination)
        self._log = _logs.setdefault((file.st_dev, file.st_ino), _SharedLog()) if prefix else None
        self.reader = threading.Thread(target=self._run, daemon=True)
        self.reader.start()

    def catch_up(self, deadline: float) -> None:
        """Waits for a slow log, but not for a child that merely keeps the pipe open."""
        while self.reader.is_alive() and time.monotonic() < min(deadline, self._moved_at + _HOLD_SECONDS):
            self.reader.join(0.01)

    def _run(self) -> None:
        held, due = b"", math.inf
        with selectors.DefaultSelector() as selector:
            selector.register(self._outlet, selectors.EVENT_READ)
            while True:
                if selector.select(due - time.monotonic() if held else None):
                    if not (data := os.read(self._outlet, _CHUNK_BYTES)):
                        break
                    if self._on_data:
                        self._on_data(data)
                    held += data
                ready = held.rfind(b"\n") + 1
                if not self._prefix or (not ready and time.monotonic() >= due):
                    ready = len(held)
                self._pass_on(held[:ready])
                held = held[ready:]
                if ready or due == math.inf:
                    due = time.monotonic() + _HOLD_SECONDS if held else math.inf
        self._pass_on(held)
        if self._log:
            self._log.end_line(self, self._destination)
        os.close(self._outlet)
        os.close(self._destination)

    def _pass_on(self, data: bytes) -> None:
        if not data:
            return
        self._moved_at = math.inf
        if self._log and self._prefix:
            self._log.write(self, self._destination, self._prefix(), data)
        else:
            write_all(self._destination, data)
        self._moved_at = time.monotonic()
