"""Decides what a pod's fork server holds, and whether the pod should have one at all."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from elasticjob.agent.warm.client import ForkServer, why_no_fork
from elasticjob.hooks import memory_limit
from elasticjob.protocol import import_lists
from elasticjob.protocol.messages import AgentState, Imports, Note, Orders
from elasticjob.protocol.reasons import Reason
from elasticjob.protocol.settings import WorkerSettings
from elasticjob.protocol.text import name_some
from elasticjob.upstream.torchrun import TorchAgent

_ALWAYS = ["torch", "torch._dynamo"]  # the first optimizer imports the second, which takes as long as torch itself
_MAX_UNSUITABLE = 6  # each costs a new server, which imports the others again
_MEMORY_CHECK_SECONDS = 0.5


class ForkServerManager:
    def __init__(
        self, agent: TorchAgent, settings: WorkerSettings, add_note: Callable[[Note], None], wake: Callable[[], None]
    ) -> None:
        self.server: ForkServer | None = None
        self._agent, self._add_note, self._wake = agent, add_note, wake
        self._learns = settings.strategy == "Auto"
        self._listed = list(filter(None, settings.preload.split(",")))
        self._imports: Imports | None = None
        self._recorded: Sequence[Imports] = ()
        self._loading: Imports | None = None
        self._unsuitable = 0
        self._why_cold = ""
        self._memory_seen_at = -math.inf
        if settings.strategy in ("WarmRestart", "InPlace"):
            self._imports, self._listed = Imports(), [*_ALWAYS, *self._listed]

    @property
    def is_warming(self) -> bool:
        return self.server is not None and self._loading is not None and not self.server.is_ready

    def describe(self, state: AgentState) -> AgentState:
        """New pods take a role's last ranks, so they need the last pod's imports."""
        state = replace(state, warming=self.is_warming)
        if not self._learns:
            return state
        place = state.assignment
        is_last = place and place.first_rank + state.procs == place.role_offset + place.role_size
        wants = self._imports is None and not self._why_cold
        return replace(state, imports=self._imports if is_last else None, wants_imports=wants, why_cold=self._why_cold)

    def update(self, orders: Orders, recorded: Sequence[Imports] | None) -> None:
        """`recorded` has a list from each process once all have sent one. It is None while none is in a round."""
        if self._learns and orders.why_cold and not self._why_cold:
            self.give_up(orders.why_cold)
        if self._why_cold:
            return
        if recorded and recorded != self._recorded:
            self._recorded, self._imports = recorded, import_lists.extended(self._imports or Imports(), recorded)
        elif recorded is None and self._imports is None:
            self._imports = orders.imports
        if self.server and self.server.unsuitable:
            self._leave_out_unsuitable(*self.server.unsuitable)
        if self._imports is None or self._why_cold:
            return
        if why := self._why_no_server():
            self.give_up(why)
        elif self._imports != self._loading and not self.is_warming and not (self.server and self.server.has_died()):
            self.server = self.server or ForkServer(self._agent.command() or [], self._agent.environment(), self._wake)
            self._loading = self._imports
            self.server.load(self._imports, self._listed)

    def _why_no_server(self) -> str:
        if self.server is None and (why := why_no_fork(self._agent.command())):
            return why
        now = time.monotonic()
        if not self._learns or (self.server and not self.is_warming and now < self._memory_seen_at):
            return ""
        self._memory_seen_at = now + _MEMORY_CHECK_SECONDS
        numbers = memory_limit.limit_and_use()
        return memory_limit.why_no_room(*numbers, has_server=self.server is not None) if numbers else ""

    def _leave_out_unsuitable(self, module: str, why: str) -> None:
        self._unsuitable += 1
        if module == "torch":
            self.give_up(f"torch cannot be preloaded: {why}")
            return
        self.leave_out([module], why)
        if self._imports and self._unsuitable >= _MAX_UNSUITABLE:
            names = [entry.module for entry in self._imports.modules]
            later = names[names.index(module) :] if module in names else []
            self._imports = import_lists.skipping(self._imports, [name for name in later if name not in _ALWAYS])

    def leave_out(self, modules: Sequence[str], why: str) -> None:
        self._add_note(Note(Reason.PRELOAD_SKIPPED, f"{name_some(list(modules))} is not preloaded, because {why}"))
        self._imports = import_lists.skipping(self._imports or Imports(), modules)
        self._end_server()

    def give_up(self, why: str) -> None:
        self._why_cold = why
        self._add_note(Note(Reason.COLD_START, f"Processes start without preloading, because {why}"))
        self._end_server()

    def on_cold_start(self) -> None:
        """After a start that should have been warm, and was not."""
        if self.server and self.server.why_unusable:
            self.give_up(self.server.why_unusable)
        elif self.server:
            message = "A process started without preloading, because the fork server had died. A new server starts"
            self._add_note(Note(Reason.COLD_START, message))
            self._end_server()

    def _end_server(self) -> None:
        if self.server:
            self.server.close()
        self.server = self._loading = None
