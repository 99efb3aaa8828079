"""The agent's side of the fork server."""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from elasticjob.protocol import channel, fork_messages, wire
from elasticjob.protocol.messages import Imports

_PR_SET_CHILD_SUBREAPER = 36
_FORK_SECONDS = 30.0
_IMPORT_SECONDS = 300.0  # for one module


class ForkedProcess:
    """The part of subprocess.Popen that torch's agent and ours use."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._exited = threading.Event()
        threading.Thread(target=self._reap, daemon=True).start()

    def _reap(self) -> None:
        self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self._exited.set()

    def poll(self) -> int | None:
        return self.returncode

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self.returncode is None:
                os.kill(self.pid, number)

    def wait(self, timeout: float | None = None) -> int | None:
        if not self._exited.wait(timeout):
            raise subprocess.TimeoutExpired(str(self.pid), timeout or 0)
        return self.returncode


def why_no_fork(command: Sequence[str] | None) -> str:
    """`command` is None where torch runs a function."""
    if command is None:
        return "the launcher runs a function, not a command"
    if not (command[0] == sys.executable or Path(command[0]).name.startswith("python")):
        return f"the launcher runs {command[0]}, which is not Python"
    if any(word in ("-I", "-E", "-S") for word in command[1:3]):
        return "Python is run with -I, -E or -S, which stops ElasticJob's hook from loading"
    return ""


class ForkServer:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], on_change: Callable[[], None]) -> None:
        self.is_ready = False
        self.unsuitable: tuple[str, str] | None = None  # the module that has ended this server, and why
        self.why_unusable = ""
        self._command, self._on_change = command, on_change
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._connection, theirs = socket.socketpair()
        with theirs:
            env = {**env, channel.FORK_SERVER_VARIABLE: channel.describe(theirs.fileno())}
            self._process = subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()], start_new_session=True)
        threading.Thread(target=self._process.wait, daemon=True).start()

    def load(self, imports: Imports, listed: Sequence[str]) -> None:
        """Imports more modules, in the background. `listed` are the modules that the job's spec names."""
        self.is_ready = False
        threading.Thread(target=self._load, args=[imports, listed], daemon=True).start()

    def _load(self, imports: Imports, listed: Sequence[str]) -> None:
        replies = {"importing": "", "unsuitable": "the process that imported it died"}
        try:
            self._connection.settimeout(_IMPORT_SECONDS)
            fork_messages.send(self._connection, imports=wire.encode(imports).decode(), listed=listed)
            while "ready" not in replies:
                replies.update(fork_messages.receive(self._connection)[0])
            self._connection.settimeout(_FORK_SECONDS)
            self.is_ready = True
        except socket.timeout:
            self.unsuitable = replies["importing"] or "torch", f"importing it took more than {_IMPORT_SECONDS:g} s"
        except (OSError, EOFError):
            self.unsuitable = replies["importing"] or "torch", replies["unsuitable"]
        self._on_change()

    def fork(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        stdout: int,
        stderr: int,
        channels: Mapping[str, int],
        added: int = 0,
    ) -> ForkedProcess | None:
        """None if the process has to be started cold. The command's last `added` words are not the launcher's."""
        if command[0] != self._command[0] or len(command) - added != len(self._command):
            self.why_unusable = f"the launcher wraps the script's command in {command[0]}"
            return None
        try:
            descriptors = [stdout, stderr, *channels.values()]
            fork_messages.send(
                self._connection, descriptors, command=command, added=added, env=env, channels=list(channels)
            )
            return ForkedProcess(fork_messages.receive(self._connection)[0]["pid"])
        except (OSError, EOFError):
            return None

    def has_died(self) -> bool:
        return self.is_ready and self._process.returncode is not None

    def close(self) -> None:
        self._process.kill()
        self._connection.close()
