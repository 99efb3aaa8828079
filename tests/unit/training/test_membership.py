"""What a process that resizes in place reports to its agent."""

import types

import torch

from elasticjob.protocol import wire
from elasticjob.protocol.messages import TrainerState
from elasticjob.protocol.peer_errors import is_peer_failure
from elasticjob.training.agent_link import AgentLink
from elasticjob.training.group.in_place.membership import Membership
from elasticjob.training.group.process_group import GroupBroke


def test_a_broken_group_is_reported_with_its_reason():
    link = AgentLink(None)
    membership = Membership(link, torch.device("cpu"), None)
    membership._group = types.SimpleNamespace(round=1, rank=2, abort=lambda: None)
    membership.report_break(GroupBroke("no more groups"))
    failure = wire.decode(wire.encode(link.state), TrainerState).failure
    assert (failure.rank, failure.reason) == (2, "SwapFailed")
    assert is_peer_failure(failure)
