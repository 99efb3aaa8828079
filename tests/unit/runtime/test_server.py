"""Callers that hold the job's token and still misbehave. tests/e2e/test_trust.py has those that do not hold it."""

import pytest

from elasticjob.protocol import wire
from elasticjob.protocol.messages import AgentState, Beat, GiveUp, Intent, PodInfo, Standing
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


def test_a_trainer_and_100_pods_of_16_get_the_right_ranks():
    pods = {f"worker-{n}": PodInfo(Standing.STARTING) for n in range(100)}
    pods["trainer"] = PodInfo(Standing.STARTING, group="trainer")
    procs = {pod: 1 if info.group else 16 for pod, info in pods.items()}
    with running_coordinator() as (_, port):
        callers = {pod: Caller(port, pod) for pod in ["", *pods]}
        callers[""].send(Intent(pods, 100, 100, heartbeat_timeout=3600, groups={"trainer": 1}))
        for pod, info in pods.items():
            callers[pod].send(AgentState(pod, procs[pod], master_port=1, role=info.group or "worker"))
        assignments = {pod: callers[pod].until(lambda orders: orders.assignment).assignment for pod in pods}
        for caller in callers.values():
            caller.close()
    ranks = {
        assignment.first_rank + n: assignment.first_rank + n - assignment.role_offset
        for p, assignment in assignments.items()
        for n in range(procs[p])
    }
    assert ranks == {0: 0} | {rank: rank - 1 for rank in range(1, 1601)}
    assert assignments["trainer"].first_rank == 0
    assert {(assignment.world_size, assignment.master_address) for assignment in assignments.values()} == {
        (1601, "trainer")
    }
