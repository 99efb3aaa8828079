import pytest

from elasticjob.coordinator import rounds
from tests.simulation.world import check

# These once counted an echo in an inherited round, or left that round's members out of status.
PAST_FAILURES = [118, 611, 1292, 1350]


def test_histories_keep_the_invariants():
    stories = ["\n".join(check(seed).story) for seed in [*range(100), *PAST_FAILURES]]
    for happening in ("PodLost", "ScaledUp", "ScaledDown", "Restart 1 of", "CoordinatorReplaced", "Resumed"):
        assert any(happening in story for story in stories)


def test_the_simulation_would_notice_a_second_world(monkeypatch):
    monkeypatch.setattr(rounds, "_second_world", lambda *_: None)
    with pytest.raises(AssertionError, match="two worlds"):
        for seed in range(500):
            check(seed)
