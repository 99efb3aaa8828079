"""Callers that hold the job's token and still misbehave. tests/e2e/test_trust.py has those that do not hold it."""

import pytest

from elasticjob import wire
from elasticjob.protocol import AgentState, Beat, GiveUp, Intent, PodInfo, Standing
from tests.support.loopback import Caller, running_coordinator

INTENT = Intent({"good": PodInfo(Standing.STARTING)}, 1, 1, heartbeat_timeout=3600)


@pytest.fixture(scope="module")
def port():
    with running_coordinator() as (_, port):
        good = Caller(port, "good")
        good.send(AgentState("ip", 1, master_port=1))
        yield port
        good.close()


@pytest.fixture
def bad(port):
    caller = Caller(port, "bad")
    yield caller
    caller.close()
    operator = Caller(port)
    operator.send(INTENT)
    assert operator.until(lambda view: view.running).round == 1
    operator.close()


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (b"\xff\xfe\n", "one line of JSON"),
        (INTENT, "expected Beat or AgentState"),
        (AgentState("ip", 0), "from 1 to 4096 processes"),
        (AgentState("ip", 1, contact_port=70_000), "port is out of range"),
        (AgentState("ip", 1, gave_up=GiveUp("good", "JoinTimeout", "")), "only for itself"),
    ],
    ids=["garbage", "intent", "procs", "port", "impostor"],
)
def test_a_wrong_message_is_refused(bad, message, reason):
    bad.send(message)
    assert reason in bad.until(lambda answer: hasattr(answer, "reason")).reason


@pytest.mark.parametrize("chunk", [b"x" * 100_000, wire.encode(Beat()) * 3000], ids=["endless-line", "never-reads"])
def test_a_flood_is_cut(bad, chunk):
    with pytest.raises(ConnectionError):
        for _ in range(1000):
            bad.send(chunk)
