"""When a training process was last seen to do something. Printing counts least, since a stuck job often prints."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import time
from pathlib import Path

from elasticjob.protocol.summaries import RankSummary

_WORK_BYTES = 32 << 10  # between two checks
_CPU_SHARE = 0.05
_CPU_CHECK_SECONDS = 3.0


def _bytes_moved(pid: int) -> int:
    """By the main thread only, because a logger's background thread also writes during a hang."""
    try:
        return sum(map(int, re.findall(r"[rw]char: (\d+)", Path(f"/proc/{pid}/task/{pid}/io").read_text())))
    except OSError:
        return 0


def _cpu_seconds(session: int) -> float:
    """With its children, because a compiler's main thread only waits for those."""
    ticks = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(process.name)) == session:
                ticks += sum(map(int, (process / "stat").read_text().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


class Activity:
    def __init__(self) -> None:
        self._worked_at = self._used_cpu_at = self._printed_at = time.monotonic()
        self._bytes_moved = 0
        self._cpu: tuple[float, float] | None = None  # when it was read, and its value

    @property
    def progress_at(self) -> float:
        return max(self._worked_at, self._printed_at)

    def on_work(self) -> None:
        self._worked_at, self._cpu = time.monotonic(), None

    def check(self, pid: int, session: int, is_waiting: bool) -> None:
        """A rank that waits in NCCL uses a whole CPU, so that counts only for the others."""
        now, moved = time.monotonic(), _bytes_moved(pid)
        if moved >= self._bytes_moved + _WORK_BYTES:
            self.on_work()
        elif moved != self._bytes_moved:
            self._printed_at = now
        self._bytes_moved, before = moved, self._cpu
        if not is_waiting and now >= (before[0] if before else self._worked_at) + _CPU_CHECK_SECONDS:
            self._cpu = now, _cpu_seconds(session)
            if before and self._cpu[1] - before[1] > _CPU_SHARE * (now - before[0]):
                self._used_cpu_at = now

    def added_to(self, summary: RankSummary, rank: int) -> RankSummary:
        now, busy_at = time.monotonic(), max(self._worked_at, self._used_cpu_at)
        return dataclasses.replace(
            summary,
            rank=rank,
            seconds_without_work=round(now - self._worked_at, 1),
            seconds_without_cpu=round(now - busy_at, 1),
            seconds_without_output=round(now - max(busy_at, self._printed_at), 1),
        )
