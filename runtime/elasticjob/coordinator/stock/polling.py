"""Polls the stock handler's state and edits it, in the c10d store or in etcd."""

from __future__ import annotations

import dataclasses
import json
import logging
import threading
import time
from typing import Protocol

from elasticjob.coordinator.rendezvous import Rendezvous
from elasticjob.coordinator.stock import stock_state
from elasticjob.coordinator.stock.round_manager import StockRoundManager
from elasticjob.protocol.messages import AgentState, Intent, Note, View, Wait
from elasticjob.protocol.reasons import Reason
from elasticjob.protocol.settings import MAX_PROCS

_POLL_SECONDS = 0.1
log = logging.getLogger(__name__)


class Unavailable(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.wait = Wait(reason, message)


class Backend(Protocol):
    handler: str  # its name in status
    is_always_used: bool  # if not, the job uses it only once an agent has written to it

    def open(self) -> None:
        """May wait for the first agent that needs it."""

    def read_state(self) -> bytes | None: ...
    def replace_state(self, expected: bytes, desired: bytes) -> bool: ...
    def read_role(self, stock_round: int, index: int) -> bytes | None: ...
    def read_notes(self) -> list[Note]: ...


class StockRendezvous(Rendezvous):
    """Polls in its own thread, because a store may be slow, and the server must still answer the operator."""

    def __init__(self, backend: Backend, epoch: float) -> None:
        self._backend = backend
        self._manager = StockRoundManager(epoch, self._count_procs)
        self._view: View | None = None
        self._has_managed_agents = False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def has_failed(self) -> bool:
        return not self._thread.is_alive()

    def on_state(self, pod: str, state: AgentState, now: float) -> None:
        """A job has one handler, so the store is ignored once a managed agent has reported."""
        self._has_managed_agents = True

    def view(self, now: float) -> View | None:
        return None if self._has_managed_agents else self._view

    def _run(self) -> None:
        self._backend.open()
        while True:
            if self.intent and not self._has_managed_agents:
                self._view = self.poll(self.intent, time.monotonic())
            time.sleep(_POLL_SECONDS)

    def poll(self, intent: Intent, now: float) -> View | None:
        problem, stored, notes = None, None, []
        try:
            if stored := self._backend.read_state():
                self._edit(stored, intent, now)
            notes = self._backend.read_notes()
        except stock_state.UnreadableState as error:
            problem = Wait(Reason.STATE_UNREADABLE, str(error))
        except Unavailable as error:
            problem = error.wait
        if problem and not (self._view and self._view.wait == problem):
            log.warning("%s", problem.message)
        if not (problem or stored or self._view or self._backend.is_always_used):
            return None
        return dataclasses.replace(self._manager.view(problem), handler=self._backend.handler, notes=notes)

    def _edit(self, stored: bytes, intent: Intent, now: float) -> None:
        state = stock_state.decode(stored)
        wanted = self._manager.step(state, intent, now)
        # If an agent wrote meanwhile, the next poll starts from its write.
        if wanted != state and self._backend.replace_state(stored, stock_state.encode(wanted)):
            self._manager.record_write(wanted)

    def _count_procs(self, stock_round: int, index: int) -> int | None:
        try:
            procs = json.loads(self._backend.read_role(stock_round, index) or b"")["local_world_size"]
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        return procs if type(procs) is int and 0 < procs <= MAX_PROCS else None
