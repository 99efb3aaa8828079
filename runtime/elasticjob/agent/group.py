"""A pod's training processes in one round."""

from __future__ import annotations

import math
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import IO

from elasticjob.agent.process import Process
from elasticjob.echoes import is_echo
from elasticjob.protocol import Failure, Seat, Stack
from elasticjob.torch_internals import TorchAgent

_PROGRESS_LOOKS_SECONDS = 0.5
_UNWATCHED_SECONDS = 5.0  # after a longer gap between looks, we cannot say that nothing happened
_STACK_SECONDS = 0.5
_DYING_SECONDS = 3.0
_KILL_SECONDS = 5.0


class Group:
    def __init__(self, agent: TorchAgent, seat: Seat, on_change: Callable[[], None]) -> None:
        self._agent = agent
        self._on_change = on_change
        self._processes: list[Process] = []  # stays empty where torch runs a function instead of a command
        self._stopped_at = math.inf
        self._looked_at = self._watched_since = -math.inf
        agent.start(seat, self._spawn)

    def _spawn(
        self, command: Sequence[str], env: dict[str, str], stdout: IO[str] | None, stderr: IO[str] | None
    ) -> subprocess.Popen[bytes]:
        process = Process(command, env, stdout, stderr, self._on_change)
        self._processes.append(process)
        return process.popen

    def finished(self) -> bool:
        return all(process.exit_code == 0 for process in self._processes) and self._agent.has_succeeded()

    def first_failure(self) -> Failure | None:
        failures = [process.failure(self._stopped_at) for process in self._processes] or self._agent.failures()
        return min(filter(None, failures), key=lambda failure: (is_echo(failure.message), failure.at), default=None)

    def trained(self) -> bool | None:
        known = [process.trained for process in self._processes if process.trained is not None]
        return any(known) if known else None

    def idle_seconds(self) -> float:
        now = time.monotonic()
        if now - self._looked_at >= _UNWATCHED_SECONDS:
            self._watched_since = now
        if now - self._looked_at >= _PROGRESS_LOOKS_SECONDS:
            self._looked_at = now
            for process in self._processes:
                process.look_for_progress()
        return now - max(self._watched_since, max((process.progress_at for process in self._processes), default=now))

    def stacks(self) -> list[Stack]:
        for process in self._processes:
            process.ask_for_stack()
        time.sleep(_STACK_SECONDS)  # a dump has no end marker
        return [process.stack() for process in self._processes]

    def stop(self, grace_seconds: float, stop_signal: signal.Signals = signal.SIGTERM) -> None:
        if grace_seconds:
            self._let_the_culprit_exit()
        self._stopped_at = time.monotonic()
        self._agent.stop(stop_signal if grace_seconds else signal.SIGKILL, grace_seconds or _KILL_SECONDS)
        for process in self._processes:
            process.clean_up()

    def _let_the_culprit_exit(self) -> None:
        """So that its traceback is logged whole, and its exit code is its own."""
        failure = self.first_failure()
        if failure is None or is_echo(failure.message):
            return
        while time.monotonic() < failure.at + _DYING_SECONDS and any(p.is_dying() for p in self._processes):
            time.sleep(0.01)
