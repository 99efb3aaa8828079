"""The agent's side of the fork server: it keeps one ready, and says why when it cannot."""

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

from elasticjob import channel
from elasticjob.protocol import Note
from elasticjob.warm import messages

_ALWAYS = ["torch", "torch._dynamo"]  # the first optimizer imports the second, which takes as long as torch itself
_PR_SET_CHILD_SUBREAPER = 36
_FORK_SECONDS = 30.0


class ForkedProcess:
    """As much of subprocess.Popen as torch's agent and ours use."""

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


def why_cold(command: Sequence[str] | None) -> str:
    """`command` is None where torch runs a function."""
    if command is None:
        return "the launcher runs a function, not a command"
    if not (command[0] == sys.executable or Path(command[0]).name.startswith("python")):
        return f"the launcher runs {command[0]}, which is not Python"
    if any(word in ("-I", "-E", "-S") for word in command[1:3]):
        return "Python is run with -I, -E or -S, which keeps our hook out"
    return ""


class ForkServer:
    def __init__(
        self,
        command: Sequence[str] | None,
        env: Mapping[str, str],
        preload: Sequence[str],
        tell: Callable[[Note], None],
        on_change: Callable[[], None],
    ) -> None:
        self._command, self._env = command or [], env
        self._modules = list(dict.fromkeys([*_ALWAYS, *preload]))
        self._tell, self._on_change = tell, on_change
        self._connection: socket.socket | None = None
        self.is_warming = False
        if why := why_cold(command):
            self.give_up(why)
        else:
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            self._start()

    def give_up(self, why: str) -> None:
        self._close()
        self._tell(Note("ColdStart", f"Processes start cold, because {why}"))

    def fork(
        self, command: Sequence[str], env: Mapping[str, str], stdout: int, stderr: int, channels: Mapping[str, int]
    ) -> ForkedProcess | None:
        """None if the process has to be started cold."""
        if self._connection is None:
            return None
        if command[0] != self._command[0] or len(command) != len(self._command):
            self.give_up(f"the launcher wraps the script's command in {command[0]}")
            return None
        try:
            descriptors = [stdout, stderr, *channels.values()]
            messages.send(self._connection, descriptors, command=command, env=env, channels=list(channels))
            return ForkedProcess(messages.receive(self._connection)[0]["pid"])
        except (OSError, EOFError):
            self._tell(Note("ColdStart", "A process started cold, because the fork server had died. A new one starts"))
            self._close()
            self._start()
            return None

    def _close(self) -> None:
        if self._connection:
            self._connection.close()  # which ends the server
            self._connection = None

    def _start(self) -> None:
        self.is_warming = True
        threading.Thread(target=self._warm_up, daemon=True).start()

    def _warm_up(self) -> None:
        while self._connection is None:
            module, why = self._try_modules()
            if module == "torch":
                self.give_up(f"torch cannot be imported ahead: {why}")
                break
            if module:
                self._modules.remove(module)
                self._tell(Note("PreloadSkipped", f"{module} is not preloaded, because {why}"))
        self.is_warming = False
        self._on_change()

    def _try_modules(self) -> tuple[str, str]:
        """Starts a server. If that fails: the module that is to blame, and why."""
        ours, theirs = socket.socketpair()
        with theirs:
            env = {**self._env, channel.FORK_SERVER_VARIABLE: channel.describe(theirs.fileno())}
            server = subprocess.Popen(self._command, env=env, pass_fds=[theirs.fileno()], start_new_session=True)
        threading.Thread(target=server.wait, daemon=True).start()
        heard = {"importing": "torch", "unsuitable": "the process that imported it died"}
        with contextlib.suppress(OSError, EOFError):
            messages.send(ours, modules=self._modules)
            while "ready" not in heard:
                heard.update(messages.receive(ours)[0])
            ours.settimeout(_FORK_SECONDS)
            self._connection = ours
            return "", ""
        ours.close()
        return heard["importing"], heard["unsuitable"]
