"""Runs a container's command, and masks the pod's Secrets in all that it prints, also before and after torchrun.

The command cannot stay the container's first process: when that ends, the kernel kills the others, and the last lines
would be lost on their way through this one.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import select
import signal
import sys
import termios
import threading
from pathlib import Path
from typing import NoReturn

from elasticjob.agent.masking import MaskedStream, Masker
from elasticjob.agent.output import write_all
from elasticjob.boot import FIRST_PROCESS_VARIABLE

_PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_CHUNK_BYTES = 65536


def _become(command: list[str], pipes: dict[int, tuple[int, int]], is_first: bool) -> NoReturn:
    # Python has changed its own copy, to set a locale.
    entries = (entry.partition(b"=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0"))
    environ = {name: value for name, _, value in entries if name}
    if is_first:
        environ[FIRST_PROCESS_VARIABLE.encode()] = b"%d" % os.getpid()
    for stream in (1, 2):
        os.dup2(pipes.get(stream, pipes[1])[1], stream)
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        try:
            os.execvpe(command[0], command, environ)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *command], environ)  # a script with no #! line
    except OSError as error:
        write_all(
            2, os.fsencode(f"exec: {command[0]}: {'not found' if error.errno == errno.ENOENT else error.strerror}\n")
        )
        os._exit(127 if error.errno == errno.ENOENT else 126)


def _copy(source: int, destination: int, stream: MaskedStream, ended: int) -> None:
    waiting = select.poll()
    for descriptor in (source, ended):
        waiting.register(descriptor, select.POLLIN)
    while ended not in dict(waiting.poll()) and (data := os.read(source, _CHUNK_BYTES)):
        write_all(destination, stream.feed(data))
    # A process in the background may keep the pipe open, so only what is in it now is read.
    left = int.from_bytes(fcntl.ioctl(source, termios.FIONREAD, bytes(4)), sys.byteorder)
    write_all(destination, stream.feed(os.read(source, left)) + stream.end())


def _handles(pid: int, number: int) -> bool:
    caught = Path(f"/proc/{pid}/status").read_bytes().partition(b"SigCgt:")[2].split()[0]
    return bool(int(caught, 16) >> (number - 1) & 1)


def _wait_for(child: int, is_first: bool) -> int:
    """A first process gets only the signals that it handles. So a shell outlives SIGTERM while its torchrun drains."""
    while True:
        if (number := signal.sigwait({*_PASSED_ON, signal.SIGCHLD})) != signal.SIGCHLD:
            with contextlib.suppress(OSError, IndexError):
                if not is_first or _handles(child, number):
                    os.kill(child, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:  # orphans too
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                return code if code >= 0 else 128 - code


def run(command: list[str]) -> NoReturn:
    masker, is_first = Masker(os.environ), os.getpid() == 1
    pipes = {stream: os.pipe() for stream in ((1,) if os.path.sameopenfile(1, 2) else (1, 2))}
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
    if not (child := os.fork()):
        _become(command, pipes, is_first)
    ended, tell_ended = os.pipe()
    copiers = []
    for stream, (outlet, inlet) in pipes.items():
        os.close(inlet)
        copiers.append(threading.Thread(target=_copy, args=[outlet, stream, MaskedStream(masker), ended]))
        copiers[-1].start()
    code = _wait_for(child, is_first)
    os.close(tell_ended)
    for copier in copiers:
        copier.join()
    os._exit(code)
