"""The agent's connection to the training library in one process. A script without the library sends nothing."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable

from elasticjob.protocol import wire
from elasticjob.protocol.messages import TrainerOrders, TrainerState


class LibraryLink:
    def __init__(self, connection: socket.socket, on_change: Callable[[], None]) -> None:
        self.state = TrainerState()
        self.has_reported = self.was_in_place = False
        self._connection = connection
        self._on_change = on_change
        self._orders: TrainerOrders | None = None
        self._must_send = threading.Event()
        self.reader = threading.Thread(target=self._listen, daemon=True)
        self.reader.start()

    def send(self, orders: TrainerOrders) -> None:
        if orders != self._orders:
            self._orders = orders
            self._must_send.set()

    def _write(self) -> None:
        """On its own thread, because a frozen process reads nothing, and a line must be neither dropped nor cut."""
        with contextlib.suppress(OSError):  # the connection has ended
            while self._must_send.wait():
                self._must_send.clear()
                self._connection.sendall(wire.encode(self._orders) if self._orders else b"")

    def _listen(self) -> None:
        lines = self._connection.makefile("rb")
        with self._connection, lines, contextlib.suppress(OSError, wire.ProtocolError):
            for line in lines:
                self.state = wire.decode(line, TrainerState)
                self.was_in_place |= self.state.in_place
                if self.state == TrainerState():  # a shell may start a new program on the same connection
                    self._must_send.set()
                if not self.has_reported:  # nobody would have read earlier orders
                    self.has_reported = True
                    threading.Thread(target=self._write, daemon=True).start()
                self._on_change()
        self._must_send.set()  # the writer finds the socket closed
