"""The coordinator's server. It authenticates callers, passes their messages on, and sends out what has changed."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import logging
import time
from collections.abc import Sequence
from typing import Any

from elasticjob.coordinator.rendezvous import Rendezvous
from elasticjob.coordinator.server.addresses import Addresses, caller_of
from elasticjob.protocol import wire
from elasticjob.protocol.address_proof import AddressProof
from elasticjob.protocol.messages import VERSION, AgentState, Beat, Hello, Intent, Orders, Refusal
from elasticjob.protocol.settings import MAX_PROCS, CoordinatorSettings
from elasticjob.protocol.summaries import Summary

_TICK_SECONDS, _LONGEST_TICK_SECONDS = 0.1, 0.3  # a step visits every pod, so a large job steps less often
_TICK_SECONDS_PER_POD = 0.0003
_HELLO_SECONDS = 3.0
_SILENCE_SECONDS = 60.0  # or twice the heartbeat timeout, if that is longer
_BEAT = wire.encode(Beat())
log = logging.getLogger(__name__)


class _Connection(asyncio.Protocol):
    def __init__(self, server: Server) -> None:
        self.pod: str | None = None  # None until the caller has shown its token; empty for the operator
        self.caller = ""
        self.proof: AddressProof | None = None
        self.held: dict[type, tuple[float, Any]] = {}  # its latest messages, until its address has been checked
        self.check: asyncio.Task[None] | None = None
        self.seen_at = time.monotonic()
        self._server = server
        self._buffer = bytearray()
        self._last_sent: object = None

    @property
    def _limit(self) -> int:
        if self.pod is None:
            return wire.MAX_HELLO_BYTES
        return wire.MAX_AGENT_BYTES if self.pod else wire.MAX_OPERATOR_BYTES

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self.caller = caller_of(transport)
        self._server.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.on_close(self)

    def data_received(self, data: bytes) -> None:
        *endings, rest = data.split(b"\n")
        try:
            for ending in endings:
                self._append(ending)
                line, self._buffer = bytes(self._buffer), bytearray()
                self.seen_at = time.monotonic()
                self._server.on_line(self, line)
            self._append(rest)
        except wire.ProtocolError as error:
            self.refuse(str(error))

    def _append(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) > self._limit:
            raise wire.ProtocolError(f"a message may hold at most {self._limit} bytes")

    def write(self, data: bytes) -> None:
        if self._transport.get_write_buffer_size() > self._limit:  # it has stopped reading
            self.close()
        elif not self._transport.is_closing():
            self._transport.write(data)

    def send_if_changed(self, message: object) -> None:
        if message != self._last_sent:
            self._last_sent = message
            self.write(wire.encode(message))

    def refuse(self, reason: str) -> None:
        log.warning("the coordinator refused %s: %s", self.pod or "a caller", reason)
        self.write(wire.encode(Refusal(reason)))
        self.close()

    def close(self) -> None:
        self._transport.abort()


class Server:
    def __init__(self, settings: CoordinatorSettings, handlers: Sequence[Rendezvous], addresses: Addresses) -> None:
        """The operator gets the view of the first handler that has one."""
        self.connections: set[_Connection] = set()
        self._settings, self._handlers, self._addresses = settings, handlers, addresses
        self._unchecked: set[_Connection] = set()  # they have shown the token, but may not be the pods that they name
        self._has_begun = False
        self._intent: Intent | None = None
        self._by_pod: dict[str, _Connection] = {}
        self._changed = asyncio.Event()
        self._reported: set[str] = set()  # since the last step
        self._logged_round = 0

    async def serve(self) -> None:
        host, port = self._settings.listen_address or None, int(self._settings.control_port)
        async with await asyncio.get_running_loop().create_server(lambda: _Connection(self), host, port, backlog=4096):
            log.info("listening")
            for handler in self._handlers:
                handler.start()
            while not any(handler.has_failed() for handler in self._handlers):
                tick = min(max(_TICK_SECONDS, len(self._by_pod) * _TICK_SECONDS_PER_POD), _LONGEST_TICK_SECONDS)
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), tick)
                self._changed.clear()
                self._step(time.monotonic())

    def on_line(self, connection: _Connection, line: bytes) -> None:
        if connection.pod is None:
            greeting = wire.decode(line, Hello, *(() if connection.proof else (AddressProof,)))
            if isinstance(greeting, Hello):
                self._on_hello(connection, greeting)
            else:
                connection.proof = greeting
            return
        message = wire.decode(line, Beat, *((AgentState, Summary) if connection.pod else (Intent,)))
        if isinstance(message, AgentState):
            _check_state(connection.pod, message)
        if isinstance(message, Beat):
            connection.write(_BEAT)
        if self._by_pod.get(connection.pod) is connection:
            self._pass_on(connection.pod, message, connection.seen_at)
        else:
            connection.held[type(message)] = connection.seen_at, message

    def _pass_on(self, pod: str, message: Any, now: float) -> None:
        if isinstance(message, Beat):
            for handler in self._handlers:
                handler.on_beat(pod, message.idle_seconds, now)
            return
        if isinstance(message, Summary):
            for handler in self._handlers:
                handler.on_summary(pod, message)
            return
        if isinstance(message, Intent):
            self._intent = message
            self._addresses.follow(message)
        else:
            for handler in self._handlers:
                handler.on_state(pod, message, now)
            self._reported.add(pod)
        self._changed.set()

    def on_close(self, connection: _Connection) -> None:
        self.connections.discard(connection)
        self._unchecked.discard(connection)
        if connection.pod is not None and self._by_pod.get(connection.pod) is connection:
            del self._by_pod[connection.pod]
            for handler in self._handlers:
                handler.on_disconnect(connection.pod, time.monotonic())
            self._changed.set()

    def _on_hello(self, connection: _Connection, hello: Hello) -> None:
        if hello.version != VERSION:
            raise wire.ProtocolError(f"this coordinator uses protocol version {VERSION}, not {hello.version}")
        expected = wire.digest(self._settings.token) if hello.pod else self._settings.operator_digest
        if not hmac.compare_digest(wire.digest(hello.token), expected):
            raise wire.ProtocolError("the token is not this job's")
        connection.pod = hello.pod
        if hello.pod:
            self._unchecked.add(connection)
            self._check_address(connection, hello.pod)
        else:
            self._admit(connection, "")

    def _check_address(self, connection: _Connection, pod: str) -> None:
        real = self._addresses.of(pod)
        if self._addresses.is_of_pod(connection.caller, pod):
            self._unchecked.discard(connection)
            self._admit(connection, pod)
        elif real and not connection.check:
            connection.check = asyncio.create_task(self._call_back(connection, pod))
        elif real is None and self._intent:
            _stop_stale_round(connection)

    async def _call_back(self, connection: _Connection, pod: str) -> None:
        if not await self._addresses.learn(connection.caller, pod, connection.proof):
            self._unchecked.discard(connection)
            connection.refuse(f"the call comes from {connection.caller}, and pod {pod} has not made it")
        self._changed.set()

    def _admit(self, connection: _Connection, pod: str) -> None:
        if connection.proof and connection.proof.is_for_store:
            connection.write(_BEAT)
        elif (replaced := self._by_pod.get(pod)) is not connection:
            if replaced:
                replaced.close()
            self._by_pod[pod] = connection
            self._reported.add(pod)
            for at, message in sorted(connection.held.values(), key=lambda held: held[0]):
                self._pass_on(pod, message, at)
            self._changed.set()

    def _step(self, now: float) -> None:
        for connection in sorted(self._unchecked, key=lambda connection: connection.seen_at):
            self._check_address(connection, connection.pod or "")
        # A new coordinator would take the members that it is still calling back for lost.
        self._has_begun |= self._intent is not None and not any(connection.check for connection in self._unchecked)
        for handler in self._handlers:
            handler.intent = self._intent if self._has_begun else None
            handler.step(now)
        self._close_silent_connections(now)
        if not self._has_begun:
            return
        view = next(filter(None, (handler.view(now) for handler in self._handlers)))
        self._send("", view)
        reported, self._reported = self._reported, set()
        for handler in self._handlers:
            for pod, orders in handler.new_orders(self._by_pod, reported):
                self._send(pod, orders)
        if view.history and (record := view.history[-1]).number > self._logged_round:
            self._logged_round = record.number
            log.info("round %d: world size %d, %s %s", record.number, record.world_size, record.cause, record.detail)

    def _send(self, pod: str, message: object) -> None:
        if connection := self._by_pod.get(pod):
            connection.send_if_changed(message)

    def _close_silent_connections(self, now: float) -> None:
        timeout = max(_SILENCE_SECONDS, 2 * self._intent.heartbeat_timeout if self._intent else 0)
        for connection in list(self.connections):
            if connection.pod is None and now - connection.seen_at > _HELLO_SECONDS:
                connection.refuse("the caller did not identify itself in time")
            elif now - connection.seen_at > timeout:
                connection.close()


def _stop_stale_round(connection: _Connection) -> None:
    """The job has no such pod, so nothing that it says counts. But it may be one that was given up and still trains."""
    _, state = connection.held.get(AgentState, (0, None))
    if state and state.assignment:
        connection.send_if_changed(Orders(ended=state.assignment.round, keep_from=state.assignment.round + 1))


def _check_state(pod: str, state: AgentState) -> None:
    if not 0 < state.procs <= MAX_PROCS:
        raise wire.ProtocolError(f"a pod may have from 1 to {MAX_PROCS} processes")
    if not 0 <= state.master_port < 65536 or not 0 <= state.contact_port < 65536:
        raise wire.ProtocolError("a port is out of range")
    if state.gave_up and state.gave_up.pod != pod:
        raise wire.ProtocolError("a pod may report only for itself")
