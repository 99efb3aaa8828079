"""The fork server. It is the script's own command line, held in `sitecustomize` before the script has begun.

Each fork returns from there, and the interpreter goes on to run the script as it always does. So argv, `-m`,
`__main__`, tracebacks, exit codes and `atexit` need no imitation.
"""

from __future__ import annotations

import gc
import os
import socket
import sys
import traceback
from pathlib import Path
from typing import Any

from elasticjob import channel, torch_internals
from elasticjob.warm import messages
from elasticjob.warm.preload import Preloaded, Unsuitable, individualize


def serve(descriptor: int) -> Preloaded:
    """Returns only in a forked process. Whatever goes wrong, the server itself must never go on to run the script."""
    try:
        with socket.socket(fileno=descriptor) as agent:
            started_with = dict(os.environ)
            preloaded = _preload(agent, messages.receive(agent)[0]["modules"])
            from_imports = {name: value for name, value in os.environ.items() if started_with.get(name) != value}
            request, descriptors = _fork_on_request(agent)
        _become(request, descriptors, from_imports)
        return preloaded
    except (EOFError, ConnectionError):
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _preload(agent: socket.socket, modules: list[str]) -> Preloaded:
    # The interpreter adds this after `sitecustomize`, and the script's imports would look there first.
    first = [] if getattr(sys.flags, "safe_path", False) else [_script_folder()]
    sys.path[:0] = first
    preloaded = Preloaded()
    for module in modules:
        messages.send(agent, importing=module)
        try:
            preloaded.add(module)
        except Unsuitable as error:
            messages.send(agent, unsuitable=str(error))
            os._exit(0)
    for entry in first:
        sys.path.remove(entry)
    torch_internals.connect_to_stores_without_backoff()
    sys.stdout.flush()
    sys.stderr.flush()
    gc.freeze()  # or each process's first collection would copy every page that holds an object
    messages.send(agent, ready=True)
    return preloaded


def _script_folder() -> str:
    return str(Path.cwd() if sys.argv[0] in ("-m", "-c") else Path(sys.argv[0]).resolve().parent)


def _fork_on_request(agent: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Forks twice. The orphan falls to the agent, which is then its parent as after a cold start."""
    while True:
        request, descriptors = messages.receive(agent)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            if (middle := os.fork()) == 0:
                ours.close()
                if os.fork():
                    os._exit(0)
                os.setsid()
                theirs.sendall(str(os.getpid()).encode())
                theirs.recv(1)  # until it has its final parent
                return request, descriptors
            theirs.close()
            os.waitpid(middle, 0)
            messages.send(agent, pid=int(ours.recv(32)))
            ours.sendall(b".")
        for descriptor in descriptors:
            os.close(descriptor)


def _become(request: dict[str, Any], descriptors: list[int], from_imports: dict[str, str]) -> None:
    stdout, stderr, *channels = descriptors
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    os.environ.clear()
    os.environ.update({**request["env"], **from_imports})
    os.environ.update(zip(request["channels"], map(channel.describe, channels)))
    sys.argv[1:] = request["command"][len(request["command"]) - len(sys.argv) + 1 :]  # they may hold the local rank
    individualize()
