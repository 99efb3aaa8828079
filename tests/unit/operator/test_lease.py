"""Two replicas and one Lease, on a fake clock."""

import asyncio
import types

import pytest

from elasticjob_operator.controller import lease
from tests.support.memory_api import MemoryApi


@pytest.fixture
def world(monkeypatch):
    api = MemoryApi()
    world = types.SimpleNamespace(now=0.0, api=api)
    world.a, world.b = (lease.Lease(api.client(), "system", "lease", name) for name in "ab")
    monkeypatch.setattr(lease, "time", types.SimpleNamespace(monotonic=lambda: world.now))
    return world


def holder_for(replica, may_take_over=True):
    return asyncio.run(replica._try(may_take_over))


def test_a_standby_waits_for_as_long_as_the_leader_renews(world):
    for world.now in range(0, 100, 3):
        assert (holder_for(world.a), holder_for(world.b)) == ("a", "a")
        assert world.b.term() < world.now < world.a.term()


def test_a_silent_leaders_term_ends_before_the_next_begins(world):
    holder_for(world.a)
    while holder_for(world.b) != "b":
        world.now += 1
    assert world.a.term() < world.now == 15
    with pytest.raises(lease.LeaseLost, match="b has taken"):
        asyncio.run(world.a.keep())


def test_a_released_lease_is_taken_at_once(world):
    holder_for(world.a)
    asyncio.run(world.a.release())
    assert holder_for(world.b) == "b"
    assert world.a.term() < world.now


def test_a_renewal_that_fails_does_not_lengthen_the_term(world):
    def away(method, url):
        raise OSError("no route")

    holder_for(world.a)
    world.api.before_call, world.now = away, 8
    assert (holder_for(world.a, may_take_over=False), world.a.term()) == (None, 10)


def test_of_two_that_take_over_at_once_only_one_leads(world):
    def slip_in(method, url):
        if method == "PUT":
            world.api.request("PATCH", url, {"spec": {"holderIdentity": "c"}})

    holder_for(world.a)
    holder_for(world.b)
    world.api.before_call, world.now = slip_in, 20
    assert holder_for(world.b) is None
    assert world.b.term() < world.now


def test_nothing_is_written_after_the_term(world):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "n", "name": "p"}}
    with pytest.raises(PermissionError, match="expired"):
        asyncio.run(world.api.client(world.a.term).create(pod))
    assert not world.api.objects
