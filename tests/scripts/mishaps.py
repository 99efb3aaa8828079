"""What a test's orders can do to a process. They touch only the system and torch, and none of the library's insides."""

import contextlib
import errno
import os
import signal
import socket
import struct
import sys
import threading
import time
from pathlib import Path

import torch.distributed as dist
from control import FOLDER, log

_BYTES_RECEIVED = struct.Struct("128xQ")  # in Linux's tcp_info


def is_first(name):
    """True only once in a job, whichever process asks."""
    try:
        (FOLDER / f"{name}.taken").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def hold(name):
    log("held", name=name)
    while not (FOLDER / f"{name}.released").exists():
        time.sleep(0.02)


def lose_result_of_next_all_reduce(name):
    """This rank takes part in the exchange of gradients, is held, and then sees an error."""
    real = dist.ProcessGroup.allreduce

    def allreduce(group, tensors, *arguments, **options):
        work = real(group, tensors, *arguments, **options)
        if not (tensors[0].is_floating_point() and is_first(f"{name}-result")):
            return work
        work.wait()
        hold(name)
        raise RuntimeError("Connection reset by peer")

    dist.ProcessGroup.allreduce = allreduce


def _narrow_and_count():
    """Returns the bytes that have arrived. With small buffers, the kernel cannot finish a message that has begun."""
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError, struct.error):
            if str(link.readlink()).startswith("socket:"):
                with socket.fromfd(int(link.name), socket.AF_INET, socket.SOCK_STREAM) as own:
                    total += _BYTES_RECEIVED.unpack(own.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 136))[0]
                    for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):
                        own.setsockopt(socket.SOL_SOCKET, buffer, 100_000)
    return total


def freeze_while_receiving(name, megabytes):
    """Stops this process once so much more has arrived, which is in the middle of a larger message."""
    enough = _narrow_and_count() + megabytes * 1_000_000

    def watch():
        while _narrow_and_count() < enough:
            time.sleep(0.0005)
        freeze(name)

    threading.Thread(target=watch, daemon=True).start()


def freeze(name):
    log("held", name=name)
    os.kill(os.getpid(), signal.SIGSTOP)


def freeze_in_next_message(name):
    """Once this thread has gone on to ask for it."""
    _narrow_and_count()
    threading.Timer(0.001, freeze, [name]).start()


def heed_read_only_flag():
    """While the file `read-only` exists, Python cannot change the checkpoint folder. Permissions do not stop root."""
    saves, flag = str(FOLDER / "saves"), FOLDER / "read-only"

    def refuse(event, arguments):
        if event == "open":
            changes = arguments[2] & (os.O_WRONLY | os.O_RDWR)
        else:
            changes = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
        if changes and str(arguments[0]).startswith(saves) and flag.exists():
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(arguments[0]))

    sys.addaudithook(refuse)
