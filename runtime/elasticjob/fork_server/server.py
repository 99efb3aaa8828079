"""The fork server. It is the script's own command line, held in `sitecustomize` before the script has begun.

Each fork returns from there, and the interpreter goes on to run the script as it always does. So argv, `-m`,
`__main__`, tracebacks, exit codes and `atexit` need no imitation.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import socket
import sys
import traceback
from pathlib import Path
from typing import Any

from elasticjob.fork_server.preload import Preloaded, Unsuitable, reset_after_fork
from elasticjob.hooks.imports import STORES_MODULE, after_import
from elasticjob.protocol import channel, fork_messages, import_lists, wire
from elasticjob.protocol.messages import Import, Imports
from elasticjob.upstream import pytorch


def serve(descriptor: int) -> Preloaded:
    """Returns only in a forked process. Whatever goes wrong, the server itself must never go on to run the script."""
    try:
        started_with, preloaded = os.environ.copy(), Preloaded()
        oom_score = _set_oom_score("1000")  # if memory runs out, the kernel should end this process and no other
        after_import(STORES_MODULE, pytorch.connect_to_stores_without_backoff)
        with socket.socket(fileno=descriptor) as agent:
            request, descriptors = _serve_requests(agent, preloaded)
        _set_oom_score(oom_score)
        not_ours = {**started_with, **preloaded.script_values}
        from_imports = {name: value for name, value in os.environ.items() if not_ours.get(name) != value}
        _apply_request(request, descriptors, from_imports)
        return preloaded
    except (EOFError, ConnectionError):
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _set_oom_score(score: str) -> str:
    """Returns the previous score."""
    before, setting = "0", Path("/proc/self/oom_score_adj")
    with contextlib.suppress(OSError):
        before = setting.read_text()
        setting.write_text(score)
    return before


def _serve_requests(agent: socket.socket, preloaded: Preloaded) -> tuple[dict[str, Any], list[int]]:
    done = 0  # a later list begins with the earlier one
    while True:
        request, descriptors = fork_messages.receive(agent)
        if "imports" in request:
            imports = wire.decode(request["imports"].encode(), Imports)
            _preload(agent, preloaded, dataclasses.replace(imports, modules=imports.modules[done:]), request["listed"])
            done = len(imports.modules)
        elif _fork(agent):
            return request, descriptors
        for descriptor in descriptors:
            os.close(descriptor)


def _preload(agent: socket.socket, preloaded: Preloaded, imports: Imports, listed: list[str]) -> None:
    # The interpreter adds this after `sitecustomize`, and the script's imports would look there first.
    first = [] if getattr(sys.flags, "safe_path", False) else [_script_folder()]
    sys.path[:0] = first
    gc.disable()  # imports make many objects and little garbage, so collecting takes a fifth of their time
    preloaded.learned_variables = imports.variables
    learned = [(entry, imports.own) for entry in imports.modules]
    for entry, own in [*learned, *((Import(module), None) for module in listed)]:
        preloaded.set_variables(entry.variables)
        if not import_lists.is_within(entry.module, imports.skipped):
            fork_messages.send(agent, importing=entry.module)
            try:
                preloaded.add(entry, own)
            except Unsuitable as error:
                fork_messages.send(agent, unsuitable=str(error))
                os._exit(0)
    for folder in first:
        sys.path.remove(folder)
    sys.stdout.flush()
    sys.stderr.flush()
    gc.freeze()  # or each process's first collection would copy every page that holds an object
    gc.enable()
    fork_messages.send(agent, ready=True)


def _script_folder() -> str:
    return str(Path.cwd() if sys.argv[0] in ("-m", "-c") else Path(sys.argv[0]).resolve().parent)


def _fork(agent: socket.socket) -> bool:
    """Returns True in the new process. It forks twice, so that the agent becomes the parent, as in a cold start."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if (middle := os.fork()) == 0:
            ours.close()
            if os.fork():
                os._exit(0)
            os.setsid()
            theirs.sendall(str(os.getpid()).encode())
            theirs.recv(1)  # until it has its final parent
            return True
        theirs.close()
        os.waitpid(middle, 0)
        fork_messages.send(agent, pid=int(ours.recv(32)))
        ours.sendall(b".")
    return False


def _apply_request(request: dict[str, Any], descriptors: list[int], from_imports: dict[str, str]) -> None:
    stdout, stderr, *channels = descriptors
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    os.environ.clear()
    os.environ.update({**request["env"], **from_imports})
    os.environ.update(zip(request["channels"], map(channel.describe, channels)))
    command = request["command"]
    sys.argv[1:] = command[len(command) - request["added"] - len(sys.argv) + 1 :]  # they may hold the local rank
    reset_after_fork()
