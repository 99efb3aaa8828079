"""Orders reach the library whole, however long it takes to read them."""

import dataclasses
import socket

import pytest

from elasticjob.agent.library_link import LibraryLink
from elasticjob.protocol import wire
from elasticjob.protocol.messages import Assignment, Host, TrainerOrders, TrainerState
from tests.support.waiting import wait_for


@pytest.mark.parametrize("pods", [2, 3000], ids=["short", "longer than one write"])
@pytest.mark.parametrize("is_imported", [False, True], ids=["before the import", "while it is frozen"])
def test_the_latest_orders_arrive_after_more_than_the_socket_holds(pods, is_imported):
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
    link = LibraryLink(ours, lambda: None)
    orders = TrainerOrders(Assignment(1, 0, pods, 0, pods, "ip", 1, hosts=[Host("ip", 1)] * pods))
    if is_imported:
        theirs.sendall(wire.encode(TrainerState()))
        wait_for(lambda: link.has_reported)
    for ended in range(1, 101):
        link.send(dataclasses.replace(orders, ended=ended))
    if not is_imported:
        theirs.sendall(wire.encode(TrainerState()))
    theirs.settimeout(10)
    with theirs, theirs.makefile("rb") as lines:
        seen = [wire.decode(next(lines), TrainerOrders).ended]
        while seen[-1] < 100:
            seen.append(wire.decode(next(lines), TrainerOrders).ended)
    assert seen == (sorted(seen) if is_imported else [100])
