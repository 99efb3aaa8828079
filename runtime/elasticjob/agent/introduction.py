"""Shows the coordinator that a call comes from this pod. An init container runs it where the hook cannot load."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import threading
import time

from elasticjob.agent.output import log
from elasticjob.protocol import wire
from elasticjob.protocol.address_proof import QUESTION, AddressProof
from elasticjob.protocol.messages import VERSION, Beat, Hello, Refusal
from elasticjob.protocol.settings import CONTROL_PORT, WorkerSettings

_PATIENCE_SECONDS = 60.0  # as long as the stock handler waits for its store
_CONNECT_SECONDS, _RETRY_SECONDS = 1.0, 0.1


def offer_proof(address: str, is_for_store: bool = False) -> AddressProof:
    """Answers the coordinator's calls from now on."""
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    proof = AddressProof(listener.getsockname()[1], secrets.token_hex(16), is_for_store)

    def answer() -> None:
        while True:
            try:
                with listener.accept()[0] as caller:
                    caller.settimeout(_CONNECT_SECONDS)
                    caller.sendall(proof.answer)
                    caller.recv(len(QUESTION))  # to close with unread data could lose the answer
            except OSError:
                time.sleep(_RETRY_SECONDS)

    threading.Thread(target=answer, daemon=True).start()
    return proof


def introduce_to_store(settings: WorkerSettings) -> None:
    """If this fails, the store still admits a pod whose calls keep their address."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    proof, hello = offer_proof(settings.address, is_for_store=True), Hello(VERSION, settings.token, settings.pod)
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, wire.ProtocolError):
            answer = _ask(settings.coordinator_host, wire.encode(proof) + wire.encode(hello))
            if isinstance(answer, Refusal):
                log(f"the coordinator has refused this pod: {answer.reason}")
            return
        time.sleep(_RETRY_SECONDS)


def _ask(host: str, greeting: bytes) -> object:
    with socket.create_connection((host, CONTROL_PORT), _CONNECT_SECONDS) as call, call.makefile("rb") as lines:
        call.settimeout(_PATIENCE_SECONDS)
        call.sendall(greeting)
        return wire.decode(lines.readline(wire.MAX_HELLO_BYTES), Beat, Refusal)


if __name__ == "__main__":
    introduce_to_store(WorkerSettings.read(os.environ))
