"""The job's c10d store, and the coordinator's turns at the stock handler's state in it."""

from __future__ import annotations

import datetime
import json
import logging

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from elasticjob import torch_internals
from elasticjob.coordinator import stock_state
from elasticjob.coordinator.stock_keeper import StockKeeper
from elasticjob.protocol import Intent, View, Wait
from elasticjob.settings import MAX_PROCS

_ABSENT = "absent"
_NO_STATE_YET = b"Y2FuaW1hZGFt"  # what the stock handler stores before its first write
log = logging.getLogger(__name__)


class Store:
    def __init__(self, address: str, port: int, run_id: str, epoch: float) -> None:
        timeout = datetime.timedelta(seconds=30)
        self._store = TCPStore(address or "localhost", port, is_master=True, timeout=timeout, wait_for_workers=False)
        self._run_id = run_id
        self._keeper = StockKeeper(epoch, self._count_procs)
        self._problem = ""
        self.in_use = False

    def step(self, intent: Intent, now: float) -> None:
        key = torch_internals.stock_state_key(self._run_id)
        stored = self._peek(key)
        if stored is None or stored == _NO_STATE_YET:
            return
        self.in_use = True
        try:
            state = stock_state.decode(stored)
        except stock_state.UnreadableState as error:
            if str(error) != self._problem:
                self._problem = str(error)
                log.warning("%s", error)
            return
        self._problem = ""
        wanted = self._keeper.step(state, intent, now)
        if wanted != state:
            encoded = stock_state.encode(wanted)
            # If an agent wrote meanwhile, the next step starts from its write.
            if self._compare_set(key, stored.decode(), encoded.decode()) == encoded:
                self._keeper.note_written(wanted)

    def view(self) -> View:
        return self._keeper.view(Wait("StateUnreadable", self._problem) if self._problem else None)

    def _compare_set(self, key: str, expected: str, desired: str) -> bytes:
        return bytes(self._store.compare_set(key, expected, desired))

    def _peek(self, key: str) -> bytes | None:
        """`get` would block on a missing key, and torch 2.1 has no `check`."""
        # On newer releases, comparing a missing key wakes those who wait for it, and they read nothing.
        if hasattr(self._store, "check") and not self._store.check([key]):
            return None
        value = self._compare_set(key, _ABSENT, _ABSENT)
        return None if value == _ABSENT.encode() else value

    def _count_procs(self, stock_round: int, index: int) -> int | None:
        for key in torch_internals.stock_role_keys(self._run_id, stock_round, index):
            try:
                procs = json.loads(self._peek(key) or b"")["local_world_size"]
            except (ValueError, TypeError, KeyError, RecursionError):
                continue
            if type(procs) is int and 0 < procs <= MAX_PROCS:
                return procs
        return None
