"""Our protocol, fuzzed: a line is decoded or refused, and nothing that decodes stops a round manager."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elasticjob.coordinator.managed.round_manager import RoundManager
from elasticjob.protocol import wire
from elasticjob.protocol.messages import (
    AgentState,
    Assignment,
    Beat,
    Failure,
    Hello,
    Intent,
    Phase,
    PodInfo,
    Stack,
    Standing,
    View,
)
from elasticjob.protocol.text import last_lines, printable, shorten

STATE = AgentState("ip", 2, Phase.RUNNING, assignment=Assignment(1, 0, 2, 0, 4, "ip", 9), failure=Failure(0, 1, "boom"))
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters())
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4)


def test_a_message_survives_the_trip():
    assert wire.decode(wire.encode(STATE), Beat, AgentState) == STATE


def test_other_releases_may_add_and_omit_fields():
    line = b'{"AgentState": {"address": "ip", "procs": 1, "fromTheFuture": [1]}}'
    assert wire.decode(line, AgentState) == AgentState("ip", 1)


@pytest.mark.parametrize(
    "line",
    [b"", b"\xff\xfe\x00", b"[" * 100_000, b"[]", b'{"Beat": 1}', b'{"Beat": {"idle_seconds": NaN}}', b'{"Hello": {}}'],
    ids=lambda line: repr(line[:20]),
)
def test_garbage_is_refused(line):
    with pytest.raises(wire.ProtocolError):
        wire.decode(line, Beat, Hello)


@given(st.data())
def test_a_damaged_line_is_decoded_or_refused(data):
    line = bytearray(wire.encode(STATE))
    start = data.draw(st.integers(0, len(line)))
    line[start : start + data.draw(st.integers(0, 5))] = data.draw(st.binary(max_size=5))
    with contextlib.suppress(wire.ProtocolError):
        assert isinstance(wire.decode(bytes(line), AgentState).procs, int)


@given(st.sampled_from(sorted(vars(STATE))), values)
def test_any_value_in_any_field_is_decoded_or_refused(field, value):
    document = json.loads(wire.encode(STATE))
    document["AgentState"][field] = value
    with contextlib.suppress(wire.ProtocolError):
        state = wire.decode(json.dumps(document).encode(), AgentState)
        assert wire.decode(wire.encode(state), AgentState) == state


small = st.integers(-1, 3)
states = st.builds(
    AgentState,
    address=st.just("ip"),
    procs=st.integers(1, 2),
    phase=st.sampled_from(Phase),
    master_port=st.just(1),
    ended=small,
    assignment=st.none() | st.builds(Assignment, small, small, small, small, small, st.just("ip"), small),
    failure=st.none() | st.builds(Failure, small, small, st.just("")),
    stacks=st.none() | st.lists(st.builds(Stack, small, st.just([])), max_size=1),
    unreachable=st.lists(st.sampled_from("abx"), max_size=1),
)


@settings(max_examples=100)
@given(st.lists(st.tuples(st.sampled_from("abx"), states, st.sampled_from([0, 0.9])), max_size=12))
def test_no_run_of_well_typed_nonsense_stops_the_round_manager(messages):
    manager, now = RoundManager(0, 0), 0
    manager.intent = Intent({pod: PodInfo(Standing.STARTING) for pod in "ab"}, 2, 1, hang_timeout=1)
    for pod, state, seconds in messages:
        now += seconds
        manager.on_state(pod, state, now)
        manager.on_beat(pod, now, now)
        manager.step(now)
        wire.encode(manager.orders(pod))
        assert wire.decode(wire.encode(manager.view(now)), View).round >= 0


@given(st.text(st.characters()), st.integers(30, 300))
def test_text_is_bounded_and_free_of_control_codes(text, limit):
    for result in (printable(shorten(text * 20, limit)), last_lines(text * 20, limit)):
        assert len(result.encode()) <= limit
        assert not [char for char in result if char < " " and char not in "\n\t"]


def test_colours_titles_and_progress_bars_are_dropped():
    assert last_lines("\x1b]0;title\x07\x1b[1;31mred\x1b[0m\r\n 10%\r100%\n\u202eend\n") == "red\n100%\nend"
