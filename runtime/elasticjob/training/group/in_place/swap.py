"""A process group for one round. A process can leave it at any moment, whatever its peers are doing.

Neither aborting nor destroying a gloo group frees a collective that waits for a frozen peer. Shutting down its sockets
does, unless a transfer has begun. And a peer that dies while the group connects hangs the others. So whatever may block
runs on a thread that we can abandon.
"""

from __future__ import annotations

import collections
import contextlib
import datetime
import os
import queue
import socket
import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from elasticjob.protocol import slurm
from elasticjob.protocol.messages import Assignment
from elasticjob.training.group.process_group import GroupBroke, ProcessGroup
from elasticjob.upstream import pytorch

_TIMEOUT = datetime.timedelta(minutes=30)  # torch's default. The coordinator detects a lost peer


def _sockets() -> dict[str, int]:
    """Descriptors by inode, which unlike a descriptor is not reused."""
    found = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if (target := str(link.readlink())).startswith("socket:"):
                found[target] = int(link.name)
    return found


def _connections(known: Collection[str]) -> Iterator[tuple[socket.socket, int, int]]:
    """The TCP connections that are not among those known, each with hashes of our address and the peer's."""
    for inode, descriptor in _sockets().items():
        if inode not in known:
            with contextlib.suppress(OSError):
                blocking = os.get_blocking(descriptor)
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    os.set_blocking(descriptor, blocking)  # under a default timeout, `socket` has changed it
                    is_same = inode == f"socket:[{os.fstat(connection.fileno()).st_ino}]"
                    if is_same and connection.family in (socket.AF_INET, socket.AF_INET6):
                        yield connection, _hash(connection.getsockname()[0]), _hash(connection.getpeername()[0])


def _belongs_to_gloo(connection: socket.socket) -> bool:
    """gloo gives its sockets timeouts in the kernel, both ways. Python and most clients poll instead."""
    options = (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO)
    return all(any(connection.getsockopt(socket.SOL_SOCKET, option, 16)) for option in options)


def _hash(address: str) -> int:
    return zlib.crc32(address.removeprefix("::ffff:").encode())


class SwappableGroup(ProcessGroup):
    def __init__(self, assignment: Assignment) -> None:
        super().__init__(assignment.first_rank, assignment.world_size)
        self.round, self._assignment = assignment.round, assignment
        self._store: Any = None
        self._sockets_before = _sockets()
        self._peer_addresses: set[int] = set()
        self._aborting = threading.Lock()
        self.is_aborted, self._why_aborted = False, ""
        self.on_abort: Callable[[], None] = lambda: None
        self._calls: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def connect(self) -> None:
        connected = self._unless_aborted(self._connect)
        with self._communicating(), self._aborting:
            if not self.is_aborted:
                self._store, self._gloo = connected
                store = vars(dist)["PrefixStore"]("default", self._store)
                pytorch.init_default_group(store, self.rank, self.world_size, self._gloo, self._gpu is not None)
        self._export_variables()

    def _serve(self) -> None:
        while call := self._calls.get():
            try:
                self._outcomes.put(call())
            except Exception as error:
                self._outcomes.put(error)
            del call  # or it would keep its tensors alive

    def _unless_aborted(self, call: Callable[[], Any]) -> Any:
        outcome = None
        if not self.is_aborted:
            self._calls.put(call)
            outcome = self._outcomes.get()
        if self.is_aborted:
            raise GroupBroke(self._why_aborted)
        if isinstance(outcome, Exception):
            raise GroupBroke(str(outcome)) from outcome
        return outcome

    def run(self, collective: Callable[[], Any]) -> Any:
        """NCCL's calls do not block, and belong to the stream of the calling thread."""
        return collective() if self._gpu else self._unless_aborted(collective)

    def _wait(self, *works: Any) -> None:
        if all(work.is_completed() for work in works):
            super()._wait(*works)
        else:
            self._unless_aborted(lambda: ProcessGroup._wait(self, *works))

    def _connect(self) -> tuple[Any, Any]:
        address, port = self._assignment.master_address, self._assignment.master_port
        while self.rank and not pytorch.is_listening(address, port):
            if self.is_aborted:
                raise GroupBroke
            time.sleep(0.002)
        store = vars(dist)["TCPStore"](address, port, None, self.rank == 0, _TIMEOUT, wait_for_workers=False)
        gloo = vars(dist)["ProcessGroupGloo"](store, self.rank, self.world_size, _TIMEOUT)
        self._find_peers(gloo)
        return store, gloo

    def adopt(self) -> None:
        """Instead of connecting, takes over the default group that the script has made."""
        self._sockets_before, self._gloo = {}, dist.group.WORLD
        self._find_peers(self._gloo)

    def _find_peers(self, gloo: Any) -> None:
        own = collections.Counter(ours for _, ours, _ in self._own_connections())
        likeliest = [address for address, _ in own.most_common(2)]
        rows = ProcessGroup(self.rank, self.world_size, gloo).gather(*[*likeliest, 0, 0][:2])
        self._peer_addresses = {address for row in rows for address in row}

    def _own_connections(self) -> Iterator[tuple[socket.socket, int, int]]:
        """The connections of the store and of gloo. The script may have its own, even to a peer's address."""
        for connection, ours, peer in _connections(self._sockets_before):
            with contextlib.suppress(OSError):
                ports = connection.getsockname()[1], connection.getpeername()[1]
                if self._assignment.master_port in ports or _belongs_to_gloo(connection):
                    yield connection, ours, peer

    def _export_variables(self) -> None:
        assignment = self._assignment
        values: dict[str, object] = {"RANK": self.rank, "WORLD_SIZE": self.world_size}
        values.update(MASTER_ADDR=assignment.master_address, MASTER_PORT=assignment.master_port)
        values.update(ROLE_WORLD_SIZE=assignment.role_size or self.world_size)
        values.update(GROUP_RANK=assignment.index, GROUP_WORLD_SIZE=assignment.pods)
        values.update(ROLE_RANK=self.rank - assignment.role_offset, TORCHELASTIC_RESTART_COUNT=self.round - 1)
        os.environ.update({name: str(value) for name, value in values.items()})
        if assignment.hosts:
            os.environ.update(slurm.of_round(assignment, self.rank))

    @contextlib.contextmanager
    def _communicating(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise GroupBroke(self._why_aborted or str(error)) from error
        if self.is_aborted:
            raise GroupBroke(self._why_aborted)

    def abort(self, why: str = "the round of this process group has ended") -> None:
        """Frees whatever waits on this group, here and in its peers. Any thread may call it."""
        with self._aborting:
            if not self.is_aborted:
                self._why_aborted, self.is_aborted = why, True
                self._cut()
                self._outcomes.put(None)
                self._calls.put(None)
                self.on_abort()

    def _cut(self) -> None:
        for connection, _, peer in self._own_connections():
            if peer in self._peer_addresses:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def leave(self) -> None:
        self.abort()
        pytorch.destroy_default_group()
        # Freeing them waits for their threads, which takes a third of a whole swap.
        spent, self._store, self._gloo = [self._store, self._gloo], None, None
        threading.Thread(target=spent.clear, daemon=True).start()
