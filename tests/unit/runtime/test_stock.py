"""The stock handler's state, made by PyTorch's own classes."""

import base64
import contextlib
import dataclasses
import pickle
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import _NodeDesc, _RendezvousState

from elasticjob.coordinator.stock import stock_state
from elasticjob.coordinator.stock.round_manager import StockRoundManager
from elasticjob.coordinator.stock.stock_state import Node, StockState, UnreadableState
from elasticjob.protocol.messages import Intent, Member, PodInfo, Standing

TIME = datetime(2027, 1, 1, tzinfo=UTC)
A, B, C = (Node(address, 1, 0) for address in "abc")


def torchs_own():
    state = _RendezvousState()
    first, second, third = (_NodeDesc(*node) for node in (A, B, C))
    state.round, state.complete = 3, True
    state.participants, state.wait_list = {first: 1, second: 0}, {third}
    state.last_heartbeats = {first: TIME, second: TIME, third: datetime(2027, 1, 1)}  # torch 2.1 has no time zone
    return state


def decode(data):
    return stock_state.decode(base64.b64encode(data))


@pytest.mark.parametrize("protocol", [4, 5])
def test_state_is_read_and_written_as_torch_does(protocol):
    state = decode(pickle.dumps(torchs_own(), protocol))
    assert (state.round, state.complete, state.participants, state.wait_list) == (3, True, (B, A), {C})
    assert vars(pickle.loads(base64.b64decode(stock_state.encode(state)))) == vars(torchs_own())


def test_a_pickle_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    with pytest.raises(UnreadableState, match="not allowed"):
        decode(pickle.dumps(Touch()))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"\x80\x04Nr\xff\xff\xff\x7f.", "LONG_BINPUT is not allowed"),
        (b"\x80\x04\x8f()" + b"\x85" * 100_000 + b"\x90.", "nests too deeply"),
        (b"\x80\x04X\xff\xff\xff\x7fshort", "damaged"),
        (pickle.dumps({"round": 1}), "damaged"),
        (b"N" * (4 << 20), "larger than"),
    ],
    ids=["memo", "nesting", "length", "type", "size"],
)
def test_harmful_state_is_refused(data, why):
    with pytest.raises(UnreadableState, match=why):
        decode(data)


@given(st.data())
def test_damaged_state_is_read_or_refused(data):
    damaged = bytearray(pickle.dumps(torchs_own()))
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(damaged)))
        damaged[start : start + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=2))
    with contextlib.suppress(UnreadableState):
        state = decode(bytes(damaged))
        assert stock_state.decode(stock_state.encode(state)) == state


def intent(pods, minimum, **more):
    return Intent({pod: PodInfo(Standing.STARTING, pod) for pod in pods}, len(pods), minimum, **more)


def gathering(*nodes, **more):
    return StockState(participants=nodes, heartbeats=dict.fromkeys(nodes, TIME), **more)


def test_a_round_is_completed_by_the_jobs_own_minimum_and_in_our_order():
    manager = StockRoundManager(0, lambda *_: 2)
    assert not manager.step(gathering(C, A), intent("abc", 3), 0).complete
    completed = manager.step(gathering(C, A), intent("ca", 2), 0)
    assert (completed.complete, completed.participants) == (True, (C, A))
    manager.step(completed, intent("ca", 2), 0)
    assert manager.view(None).history[-1].world_size == 4


def test_survivors_of_a_silent_loss_are_made_to_regroup():
    manager = StockRoundManager(0, lambda *_: 1)
    running = gathering(A, B, complete=True)
    assert manager.step(running, intent("ab", 1), 0) == running
    nudged = manager.step(running, intent("b", 1), 1)
    assert nudged.participants == (B,)
    assert len(nudged.wait_list) == 1
    regrouped = manager.step(dataclasses.replace(nudged, complete=False, round=1), intent("b", 1), 2)
    assert (regrouped.complete, regrouped.wait_list) == (True, set())


def test_a_dropped_member_that_never_returns_is_abandoned_unless_all_are_silent():
    manager = StockRoundManager(0, lambda *_: 1)
    manager.step(gathering(A, B, complete=True), intent("ab", 1), 0)
    for now, nodes, abandoned in [(10, [A], []), (29, [A], []), (31, [A], ["b"]), (32, [], []), (99, [], [])]:
        manager.step(gathering(*nodes, round=1), intent("ab", 1), now)
        assert manager.view(None).abandoned == abandoned


def test_each_closure_is_reopened_only_on_the_operators_word():
    manager, closed = StockRoundManager(0, lambda *_: 1), gathering(A, closed=True)
    for serial in (1, 2):
        assert manager.step(closed, intent("ab", 2, reopen=serial - 1), 0) == closed
        assert manager.view(None).closure.serial == serial
        reopened = manager.step(closed, intent("ab", 2, reopen=serial), 0)
        assert reopened == dataclasses.replace(closed, closed=False)
        manager.record_write(reopened)


@pytest.mark.parametrize(
    ("participants", "b_is_gone", "running"),
    [((A, B), False, True), ((A, B), True, False), ((B,), False, False), ((B,), True, False)],
)
def test_a_new_coordinator_takes_up_the_round_that_is_in_etcd(participants, b_is_gone, running):
    pods = {name: PodInfo(Standing.STARTING, name) for name in "ab"[: 2 - b_is_gone]}
    intent = Intent(pods, 2, 1, saved_round=7, saved_members=[Member("a", 2), Member("b", 2)])
    manager = StockRoundManager(0, lambda stock_round, index: 2)
    state = StockState(3, complete=True, participants=participants, heartbeats=dict.fromkeys(participants, TIME))
    state = manager.step(state, intent, 0)
    manager.step(state, intent, 0)
    view = manager.view(None)
    assert (view.round, view.history, view.running) == (7, [], running)
    assert (B in state.participants) != b_is_gone
