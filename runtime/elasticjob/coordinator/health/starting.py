"""What the ranks of a round are doing until it trains, and whether they can ever meet."""

from __future__ import annotations

from collections.abc import Sequence

from elasticjob.coordinator.health.stack_listing import name_ranks
from elasticjob.protocol.summaries import Meeting, RankSummary
from elasticjob.protocol.text import name_some

_LOOPBACK = ("localhost", "127.0.", "::1", "0.0.0.0")
_IDLE_SECONDS = 10.0
_MEETING_SECONDS = 3.0  # ranks that are all there, with the right settings, meet sooner
_GROUPS_SHOWN = 6
_KEEP_THE_ADDRESS = (
    "Keep the MASTER_ADDR and MASTER_PORT that the launcher has set, and give init_process_group no init_method"
)
_KEEP_THE_RANKS = "Keep the RANK and WORLD_SIZE that the launcher has set, and give init_process_group neither"


def _doing(rank: RankSummary) -> str:
    where, is_idle = rank.whereabouts, rank.seconds_without_cpu >= _IDLE_SECONDS
    if where and where.meeting:
        return f"waiting for the others at {_address(where.meeting)}"
    if where and where.downloads:
        return "waiting for a download" if is_idle else "downloading"
    if not is_idle:
        return "working"
    return "waiting for other ranks" if rank.is_waiting else "waiting"


def list_whereabouts(ranks: Sequence[RankSummary]) -> str:
    """A line for each set of ranks that do the same, the rarest first."""
    alike: dict[str, list[int]] = {}
    for rank in ranks:
        line = rank.whereabouts.line if rank.whereabouts else ""
        alike.setdefault(_doing(rank) + f", at {line}" * bool(line), []).append(rank.rank)
    groups = sorted(alike.items(), key=lambda group: len(group[1]))
    return "\n".join(f"{name_ranks(numbers, 4)}: {doing}" for doing, numbers in groups[:_GROUPS_SHOWN])


def _address(meeting: Meeting) -> str:
    return f"{meeting.host}:{meeting.port}"


def why_they_cannot_meet(ranks: Sequence[RankSummary], master: str, in_first_pod: int) -> str:
    """The cause and the fix. Only once every rank waits is it certain that no other will come."""
    meetings = {rank.rank: meeting for rank in ranks if rank.whereabouts and (meeting := rank.whereabouts.meeting)}
    if len(meetings) < len(ranks) or min(rank.seconds_without_work for rank in ranks) < _MEETING_SECONDS:
        return ""
    addresses: dict[str, list[int]] = {}
    for rank, meeting in meetings.items():
        addresses.setdefault(_address(meeting), []).append(rank)
    replaced = f"The launcher gave them {master}, and the script has replaced that. {_KEEP_THE_ADDRESS}"
    if len(addresses) > 1:
        each = name_some([f"{name_ranks(numbers, 3)} at {address}" for address, numbers in addresses.items()])
        return f"The ranks wait in init_process_group at different addresses: {each}. {replaced}"
    (address,) = addresses
    if address != master and address.startswith(_LOOPBACK) and len(ranks) > in_first_pod:
        return f"The ranks wait in init_process_group at {address}, which is another machine in each pod. {replaced}"
    given = sorted((meeting.rank, meeting.world_size) for meeting in meetings.values())
    if given != [(rank, len(ranks)) for rank in range(len(ranks))]:
        rank, odd = next(
            each for each in meetings.items() if (each[1].rank, each[1].world_size) != (each[0], len(ranks))
        )
        passed = f"Rank {rank} of {len(ranks)} has called itself rank {odd.rank} of {odd.world_size}"
        return f"The ranks wait in init_process_group. {passed}. {_KEEP_THE_RANKS}"
    return ""
