"""The job's c10d store. Our own handler has no use for it, so torch is imported only for the first caller."""

from __future__ import annotations

import datetime
import select
import socket
from typing import Any

from elasticjob.protocol.messages import Note
from elasticjob.protocol.reasons import Reason
from elasticjob.protocol.settings import STORE_NOTE_KEY
from elasticjob.upstream import torchrun

_ABSENT = b"absent"
_NO_STATE_YET = b"Y2FuaW1hZGFt"  # what the stock handler stores before its first write


class Store:
    handler, is_always_used = "C10d", False

    def __init__(self, run_id: str) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=4096)  # other pods come through the gate
        self.endpoint: tuple[str, int] = self._listener.getsockname()
        self._run_id = run_id
        self._state_key = torchrun.stock_state_key(run_id)
        self._store: Any = None

    def open(self) -> None:
        select.select([self._listener], [], [])
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        self._store = TCPStore(
            *self.endpoint,
            is_master=True,
            timeout=datetime.timedelta(seconds=30),
            wait_for_workers=False,
            master_listen_fd=self._listener.detach(),
        )

    def read_state(self) -> bytes | None:
        stored = self._peek(self._state_key)
        return None if stored == _NO_STATE_YET else stored

    def replace_state(self, expected: bytes, desired: bytes) -> bool:
        return self._compare_set(self._state_key, expected, desired) == desired

    def read_role(self, stock_round: int, index: int) -> bytes | None:
        keys = torchrun.stock_role_keys(self._run_id, stock_round, index)
        return next(filter(None, map(self._peek, keys)), None)

    def read_notes(self) -> list[Note]:
        message = self._peek(STORE_NOTE_KEY)
        return [Note(Reason.STOCK_HANDLER, message[:1000].decode(errors="replace"))] if message else []

    def _compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        return bytes(self._store.compare_set(key, expected.decode(), desired.decode()))

    def _peek(self, key: str) -> bytes | None:
        """`get` would block on a missing key, and torch 2.1 has no `check`."""
        # On newer releases, comparing a missing key wakes the clients that wait for it, and they read nothing.
        if hasattr(self._store, "check") and not self._store.check([key]):
            return None
        value = self._compare_set(key, _ABSENT, _ABSENT)
        return None if value == _ABSENT else value
