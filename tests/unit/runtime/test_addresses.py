"""The coordinator admits only the job's own addresses. Each caller here has a loopback address of its own."""

import asyncio
import contextlib
import dataclasses
import socket

import pytest

from elasticjob.agent.introduction import offer_proof
from elasticjob.coordinator.server import addresses
from elasticjob.coordinator.server.store_gate import StoreGate
from elasticjob.protocol.address_proof import AddressProof
from elasticjob.protocol.messages import (
    AgentState,
    Assignment,
    Beat,
    Intent,
    Member,
    Note,
    Orders,
    PodInfo,
    Refusal,
    Standing,
)
from tests.support.loopback import Caller, free_port, running_coordinator

POD, NODE, STRANGER = "127.0.0.20", "127.0.0.21", "127.0.0.22"


def intent(address=POD, standing=Standing.STARTING):
    return Intent({"pod": PodInfo(standing, address)}, 1, 1, heartbeat_timeout=3600)


def test_the_token_alone_does_not_make_a_caller_one_of_the_pods():
    with running_coordinator() as (_, port), contextlib.ExitStack() as stack:

        def call(pod, source, proof=None):
            caller = stack.enter_context(contextlib.closing(Caller(port, pod, source, proof)))
            caller.send(AgentState(source, 2 if source == STRANGER else 1, master_port=1))
            return caller

        proof = offer_proof(POD)
        proofs = [
            None,
            AddressProof(free_port(), "a"),
            dataclasses.replace(proof, nonce="a"),
            AddressProof(70_000, "a"),
        ]
        translated, *strangers = call("pod", NODE, proof), *(call("pod", STRANGER, each) for each in proofs)
        operator = stack.enter_context(contextlib.closing(Caller(port)))
        operator.send(intent(address=""))
        assert not operator.until(lambda view: True).members
        operator.send(intent())
        for stranger in strangers:
            refusal = Refusal(f"the call comes from {STRANGER}, and pod pod has not made it")
            assert stranger.until(lambda answer: True) == refusal
        assert translated.until(lambda orders: orders.assignment).assignment.master_address == NODE
        assert operator.until(lambda view: view.running).members == [Member("pod", 1)]

        assert isinstance(call("pod", POD).until(lambda answer: True), Orders)
        for_store = dataclasses.replace(proof, is_for_store=True)
        assert call("pod", "127.0.0.23", for_store).until(lambda answer: True) == Beat()

        given_up = call("given-up", STRANGER)
        given_up.send(AgentState(STRANGER, 1, assignment=Assignment(7, 0, 1, 0, 1, "", 0), notes=[Note("A", "b")]))
        assert given_up.until(lambda orders: True) == Orders(ended=7, keep_from=8)
        operator.send(dataclasses.replace(intent(), pods={}))
        assert not operator.until(lambda view: not view.running).notes


def test_the_token_is_enough_where_no_call_reaches_the_pod(monkeypatch):
    monkeypatch.setattr(addresses, "_CONNECT_SECONDS", 0.02)
    known = addresses.Addresses()
    known.follow(intent())
    # A listener whose queue is full drops further calls, as a firewall does.
    with socket.create_server((POD, 0), backlog=0) as full, socket.create_connection(full.getsockname()):
        assert asyncio.run(known.learn(NODE, "pod", AddressProof(full.getsockname()[1], "a")))


def test_who_reaches_the_store():
    async def greet(reader, writer):
        writer.write(await reader.read(5))
        writer.close()

    async def reaches(source):
        reader, writer = await asyncio.open_connection("127.0.0.1", port, local_addr=(source, 0))
        writer.write(b"hello")
        with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
            return await reader.read() == b"hello"
        return False

    async def scenario():
        async with await asyncio.start_server(greet, "127.0.0.1", 0) as store:
            gate = StoreGate(known := addresses.Addresses(), store.sockets[0].getsockname())
            await gate.open("127.0.0.1", port)
            early = asyncio.gather(reaches(POD), reaches(STRANGER))
            while len(gate._callers) < 2:  # noqa: ASYNC110
                await asyncio.sleep(0)
            known.follow(intent())
            assert (await early, await reaches(NODE)) == ([True, False], False)
            await known.learn(NODE, "pod", offer_proof(POD))
            assert await reaches(NODE)
            known.follow(intent(standing=Standing.GONE))
            assert (await reaches(POD), await reaches(NODE)) == (False, False)
            gate.on_state("pod", AgentState(POD, 1), 0)
            with pytest.raises(ConnectionRefusedError):
                await reaches(POD)

    port = free_port()
    asyncio.run(asyncio.wait_for(scenario(), 10))
