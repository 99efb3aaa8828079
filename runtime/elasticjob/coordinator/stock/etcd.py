"""The user's etcd, through the v2 API that PyTorch's etcd rendezvous speaks."""

from __future__ import annotations

import base64
import http.client
import json
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode

from elasticjob.coordinator.stock.polling import Unavailable
from elasticjob.coordinator.stock.stock_state import MAX_STATE_BYTES
from elasticjob.protocol.messages import Note
from elasticjob.protocol.reasons import Reason
from elasticjob.upstream import torchrun

_DEFAULT_PORT = 2379
_TIMEOUT_SECONDS = 3.0
_STATE_TTL_SECONDS = 7200  # as the agents set it
_KEY_NOT_FOUND, _COMPARE_FAILED = 100, 101


class Etcd:
    handler, is_always_used = "Etcd", True

    def __init__(self, endpoint: str, run_id: str) -> None:
        self._endpoint, self._run_id = endpoint, run_id
        host, _, port = endpoint.partition(":")
        self._connection = http.client.HTTPConnection(host, int(port or _DEFAULT_PORT), timeout=_TIMEOUT_SECONDS)
        self._state_key = torchrun.etcd_state_key(run_id)
        self._read_at = 0  # etcd's index of the state that was last read

    def open(self) -> None:
        """Each call connects if it has to."""

    def read_state(self) -> bytes | None:
        node = self._call("GET", self._state_key)
        self._read_at = node.get("modifiedIndex", 0)
        return node.get("value", "").encode() or None

    def replace_state(self, expected: bytes, desired: bytes) -> bool:
        return bool(self._call("PUT", self._state_key, value=desired, prevIndex=self._read_at, ttl=_STATE_TTL_SECONDS))

    def read_role(self, stock_round: int, index: int) -> bytes | None:
        for key in torchrun.stock_role_keys(self._run_id, stock_round, index):
            if value := self._call("GET", torchrun.etcd_store_key(key)).get("value"):
                return base64.b64decode(value)
        return None

    def read_notes(self) -> list[Note]:
        return []

    def _call(self, method: str, key: str, **form: object) -> dict[str, Any]:
        """The key's node, which is empty if it is missing or a comparison has failed."""
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        try:
            self._connection.request(method, f"/v2/keys{quote(key)}", urlencode(form) or None, headers)
            with self._connection.getresponse() as response:
                body = response.read(2 * MAX_STATE_BYTES)
        except (OSError, OverflowError, UnicodeError, http.client.HTTPException) as error:
            self._connection.close()
            why = getattr(error, "strerror", None) or str(error) or type(error).__name__
            message = f"etcd at {self._endpoint} does not answer ({why}). Start it, or correct rendezvous.endpoint"
            raise Unavailable(Reason.ETCD_UNREACHABLE, message) from error
        if response.getheader("X-Etcd-Index") is None and response.status < HTTPStatus.INTERNAL_SERVER_ERROR:
            message = f"{self._endpoint} does not serve etcd's v2 API, which PyTorch needs (HTTP {response.status})"
            raise Unavailable(Reason.ETCD_WITHOUT_V2, f"{message}. Run etcd 3.5 or older, with --enable-v2")
        try:
            answer = json.loads(body)
            return {} if answer.get("errorCode") in (_KEY_NOT_FOUND, _COMPARE_FAILED) else dict(answer["node"])
        except (ValueError, KeyError) as error:
            message = f"etcd at {self._endpoint} answers HTTP {response.status}: {body[:200].decode(errors='replace')}"
            raise Unavailable(Reason.ETCD_UNREACHABLE, message) from error
