"""The public port of the c10d store, which has no authentication. It passes on only the calls of the job's pods."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time

from elasticjob.coordinator.rendezvous import Rendezvous
from elasticjob.coordinator.server.addresses import Addresses, caller_of
from elasticjob.protocol.messages import AgentState

_HOLD_SECONDS, _POLL_SECONDS = 60.0, 0.05
_CHUNK_BYTES = 1 << 18
log = logging.getLogger(__name__)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()


class StoreGate(Rendezvous):
    def __init__(self, addresses: Addresses, store: tuple[str, int]) -> None:
        self._addresses, self._store = addresses, store
        self._listener: asyncio.AbstractServer | None = None
        self._callers: dict[asyncio.StreamWriter, object] = {}  # with their tasks, which the loop holds only weakly
        self._last_refused = ""

    async def open(self, address: str, port: int) -> None:
        self._listener = await asyncio.start_server(self._serve, address or None, port, backlog=4096)

    def on_state(self, pod: str, state: AgentState, now: float) -> None:
        """A job has one handler, and the managed one has no use for the store."""
        if self._listener:
            self._listener.close()
            self._listener = None
            for caller in self._callers:
                caller.close()

    def view(self, now: float) -> None:
        return None

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._callers[writer] = asyncio.current_task()
        try:
            if await self._admits(caller_of(writer)):
                from_store, to_store = await asyncio.open_connection(*self._store)
                await asyncio.gather(_copy(reader, to_store), _copy(from_store, writer))
        finally:
            del self._callers[writer]
            writer.close()

    async def _admits(self, caller: str) -> bool:
        """A pod may call before its kubelet has reported its address."""
        addresses, deadline = self._addresses, time.monotonic() + _HOLD_SECONDS
        while self._listener and not addresses.is_of_job(caller):
            if addresses.are_all_known or time.monotonic() > deadline:
                if caller != self._last_refused:
                    log.warning("the store refused %s, which is not the address of one of the job's pods", caller)
                self._last_refused = caller
                return False
            await asyncio.sleep(_POLL_SECONDS)
        return self._listener is not None
