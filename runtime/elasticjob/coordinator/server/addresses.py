"""The addresses from which the job's own pods call."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
from typing import Any

from elasticjob.protocol.address_proof import QUESTION, AddressProof
from elasticjob.protocol.messages import Intent

_THIS_POD = {"127.0.0.1", "::1"}
_CONNECT_SECONDS, _ANSWER_SECONDS = 1.0, 5.0


def _plain(address: str) -> str:
    with contextlib.suppress(ValueError):
        parsed = ipaddress.ip_address(address)
        return str(getattr(parsed, "ipv4_mapped", None) or parsed)
    return address


def caller_of(transport: Any) -> str:
    return _plain((transport.get_extra_info("peername") or ("",))[0])


class Addresses:
    def __init__(self) -> None:
        self.are_all_known = False
        self._real: dict[str, str] = {}  # of each pod that may run; empty until its kubelet has reported it
        self._translated: dict[str, set[str]] = {}
        self._all = set(_THIS_POD)

    def follow(self, intent: Intent) -> None:
        """The address of a pod that is gone may soon be a stranger's."""
        known = self._real
        self._real = {
            pod: info.address if info.address == known.get(pod) else _plain(info.address)
            for pod, info in intent.pods.items()
            if intent.may_run(pod)
        }
        self._translated = {pod: seen for pod, seen in self._translated.items() if pod in self._real}
        self._all = _THIS_POD.union(filter(None, self._real.values()), *self._translated.values())
        self.are_all_known = all(self._real.values())

    def of(self, pod: str) -> str | None:
        """None if the pod is not one of the job's."""
        return self._real.get(pod)

    def is_of_job(self, caller: str) -> bool:
        return caller in self._all

    def is_of_pod(self, caller: str, pod: str) -> bool:
        return caller in _THIS_POD or caller == (self._real.get(pod) or None) or caller in self._translated.get(pod, ())

    async def learn(self, caller: str, pod: str, proof: AddressProof | None) -> bool:
        """Asks the pod itself whether that call is its own. The caller has shown the job's token."""
        is_own = proof is not None and pod in self._real and await _confirms(self._real[pod], proof)
        if is_own and pod in self._real:
            self._translated.setdefault(pod, set()).add(caller)
            self._all.add(caller)
        return is_own


async def _confirms(address: str, proof: AddressProof) -> bool:
    try:
        reader, writer = await asyncio.wait_for(asyncio.open_connection(address, proof.port), _CONNECT_SECONDS)
    except (ConnectionError, OverflowError):
        return False
    except (OSError, asyncio.TimeoutError):
        return True  # a firewall lets no call through to the node, so the token has to be enough
    try:
        writer.write(QUESTION)
        return await asyncio.wait_for(reader.readexactly(len(proof.answer)), _ANSWER_SECONDS) == proof.answer
    except (OSError, EOFError, asyncio.TimeoutError):
        return False
    finally:
        writer.close()
