"""An agent's connection to the coordinator. It reconnects in the background, so training never waits for it."""

from __future__ import annotations

import contextlib
import dataclasses
import socket
import threading
import time
from collections.abc import Callable

from elasticjob.agent.introduction import offer_proof
from elasticjob.agent.output import log
from elasticjob.agent.pod_secrets import pod_secrets
from elasticjob.protocol import wire
from elasticjob.protocol.messages import AgentState, Beat, Hello, Orders, Refusal
from elasticjob.protocol.summaries import Summary

_BEATS_PER_TIMEOUT = 8
_CONNECT_SECONDS = 1.0
_RETRY_SECONDS = 0.1
_REFUSED_RETRY_SECONDS = 5.0


class _Refused(Exception):
    pass


class CoordinatorLink:
    def __init__(
        self, endpoint: tuple[str, int], hello: Hello, state: AgentState, on_orders: Callable[[], None]
    ) -> None:
        self.orders = Orders()
        self.state = state
        self.idle_seconds = 0.0
        self.is_connected = False
        self._endpoint = endpoint
        self._proof, self._hello = offer_proof(state.address), hello
        self._mask = pod_secrets().masker.mask_message
        self._on_orders = on_orders
        self._socket: socket.socket | None = None
        self._sending = threading.RLock()
        for work in (self._stay_connected, self._beat):
            threading.Thread(target=work, daemon=True).start()

    def report(self, state: AgentState) -> None:
        with self._sending:
            if state != self.state:
                self.state = state
                self._send_state()

    def send_summary(self, summary: Summary) -> None:
        """One that is lost with a connection is not sent again, since the next one follows soon."""
        self._send(self._mask(summary))

    def _send_state(self) -> None:
        self._send(dataclasses.replace(self._mask(self.state), clock=time.monotonic()))

    def _send(self, message: object) -> None:
        with self._sending, contextlib.suppress(OSError):  # the reader notices, and reconnects
            if self._socket:
                self._socket.sendall(wire.encode(message))

    def _beat(self) -> None:
        while True:
            time.sleep(min(1.0, self.orders.heartbeat_timeout / _BEATS_PER_TIMEOUT))
            self._send(Beat(self.idle_seconds))

    def _stay_connected(self) -> None:
        last_error = ""
        while True:
            try:
                self._listen(self._connect())
            except (OSError, wire.ProtocolError, _Refused) as error:
                self.is_connected = False
                if str(error) != last_error:
                    last_error = str(error)
                    log(f"this pod cannot reach the coordinator at {self._endpoint[0]} ({last_error}). It tries again")
                time.sleep(_REFUSED_RETRY_SECONDS if isinstance(error, _Refused) else _RETRY_SECONDS)

    def _connect(self) -> socket.socket:
        connection = socket.create_connection(self._endpoint, _CONNECT_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._sending:
            # The old connection stayed open until now, because the coordinator takes a closed one for a dead agent.
            old, self._socket = self._socket, connection
            self._send(self._proof)
            self._send(self._hello)
            self._send_state()
        if old:
            old.close()
        return connection

    def _listen(self, connection: socket.socket) -> None:
        with connection.makefile("rb") as lines:
            while True:
                connection.settimeout(self.orders.heartbeat_timeout)
                line = lines.readline(wire.MAX_AGENT_BYTES)
                if not line:
                    raise ConnectionResetError("the connection was closed")
                message = wire.decode(line, Beat, Orders, Refusal)
                if isinstance(message, Refusal):
                    raise _Refused(message.reason)
                if isinstance(message, Orders):
                    self.orders, self.is_connected = message, True
                    self._on_orders()
