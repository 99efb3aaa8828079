"""A pod's ports and interface, and whether it can reach its peers."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import socket
import struct
import threading
import time
from collections.abc import Callable

from elasticjob.protocol.messages import Contact
from elasticjob.protocol.reasons import Reason, with_reason
from elasticjob.upstream.pytorch import is_listening

_SIOCGIFADDR = 0x8915
_CONNECT_SECONDS = 2.0
_RECHECK_SECONDS = 10.0
_RECHECK_FAILED_SECONDS = 1.0


def hold_free_port(address: str, only_there: bool = False) -> socket.socket:
    """The port is held until the socket closes. It is free on every address, because a store listens on all."""
    holder = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    holder.bind((address if only_there else "", 0))
    return holder


def claim_pod(pod: str, run_id: str) -> socket.socket:
    """Returns a lock that only one launcher in a pod can hold."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0elasticjob/{run_id[-36:]}/{pod[-58:]}")
    except OSError as error:
        claim.close()
        message = f"Address already in use: a launcher already runs in pod {pod}"
        raise with_reason(OSError(errno.EADDRINUSE, message), Reason.DOUBLE_LAUNCH) from error
    return claim


def interface_for_gloo(address: str) -> str | None:
    """Gloo listens on the hostname's address. If that is not the pod's address, returns the interface that has it."""
    with contextlib.suppress(OSError):
        if socket.getaddrinfo(socket.gethostname(), None)[0][4][0] == address:
            return None
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(asker, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None


def _answers(contact: Contact) -> bool:
    return any(is_listening(contact.address, contact.port, _CONNECT_SECONDS) for _ in range(2))


class Reachability:
    """Answers peers' connections, and keeps trying the few peers that the coordinator names."""

    def __init__(self, address: str, on_change: Callable[[], None]) -> None:
        self._listener = hold_free_port(address, only_there=True)
        self._listener.listen()
        self.port: int = self._listener.getsockname()[1]
        self._on_change = on_change
        self._request: tuple[int, list[Contact]] = (0, [])
        self._result: tuple[int, list[str]] = (0, [])
        self._new_request = threading.Event()
        for work in (self._answer, self._check):
            threading.Thread(target=work, daemon=True).start()

    def unreachable(self, round_number: int, contacts: list[Contact]) -> list[str]:
        """Those of the contacts that did not answer their last check in this round."""
        if (round_number, contacts) != self._request:
            self._request = round_number, contacts
            self._new_request.set()
        checked_in, pods = self._result
        return pods if checked_in == round_number else []

    def _answer(self) -> None:
        while True:
            try:
                self._listener.accept()[0].close()
            except OSError:
                time.sleep(1)

    def _check(self) -> None:
        while True:
            self._new_request.wait(_RECHECK_FAILED_SECONDS if self._result[1] else _RECHECK_SECONDS)
            self._new_request.clear()
            round_number, contacts = self._request
            self._result = round_number, [contact.pod for contact in contacts if not _answers(contact)]
            self._on_change()
