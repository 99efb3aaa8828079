"""How a pod shows that a call is its own, where the network changes the caller's address.

kube-proxy does that to some calls, such as those of a pod with hostNetwork. The coordinator then calls the pod's real
address at the proof's port, sends QUESTION, and expects the digest of the proof's nonce.
"""

from dataclasses import dataclass

from elasticjob.protocol import wire

QUESTION = b"elasticjob: did you call?\n"


@dataclass(frozen=True)
class AddressProof:
    """It comes before the Hello."""

    port: int
    nonce: str
    is_for_store: bool = False  # the pod only wants its address admitted there. A Beat says that it is

    @property
    def answer(self) -> bytes:
        return f"{wire.digest(self.nonce)}\n".encode()
