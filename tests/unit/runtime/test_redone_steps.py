import pytest

from elasticjob.coordinator.managed.redone_steps import RedoneSteps
from elasticjob.protocol.messages import Steps


@pytest.mark.parametrize(
    ("rounds", "first", "redone"),
    [
        pytest.param([Steps(1, 130)], 101, 30, id="the optimizer counts its steps"),
        pytest.param([Steps(1, 130)], 131, 0, id="nothing is lost"),
        pytest.param([Steps(1, 130)], 1, 130, id="the script starts over"),
        pytest.param([Steps(1, 130, 100)], 1, 30, id="only the weights are saved"),
        pytest.param([Steps(0, 130, 100)], 0, 30, id="the optimizer does not count"),
        pytest.param([Steps(0, 130, 100), Steps(0, 20)], 0, 20, id="no save in the last round"),
        pytest.param([Steps(1, 130), None], 101, 30, id="a round without a step"),
        pytest.param([Steps(0, 130)], 0, None, id="no count and no known save"),
    ],
)
def test_steps_that_are_done_again(rounds, first, redone):
    counts = RedoneSteps()
    for reached in rounds:
        counts.on_round_end(reached, is_final=True)
    assert counts.of(Steps(first, first)) == redone


def test_nothing_is_claimed_if_every_member_was_lost():
    counts = RedoneSteps()
    counts.on_round_end(Steps(1, 1), is_final=False)
    assert counts.of(Steps(101, 101)) is None
