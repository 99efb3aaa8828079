"""Finds training that goes on although its result is wrong: values that are not finite, and replicas that differ."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from elasticjob.coordinator.health.stack_listing import name_ranks
from elasticjob.protocol.messages import Note
from elasticjob.protocol.reasons import Reason
from elasticjob.protocol.summaries import RankSummary

_TOLERANCE = 1e-6
_DRIFT_STEPS, _DRIFT_SECONDS = 10, 15.0  # a script that averages its weights by hand will have done so by then
_LOCAL_STEPS, _LOCAL_SECONDS = 1000, 60.0  # local SGD may go on for hundreds of steps before it first averages
_OTHERS_SECONDS = 5.0  # in which the other ranks report the same


def non_finite(ranks: Sequence[RankSummary]) -> Note | None:
    if not (bad := [rank for rank in ranks if rank.non_finite]):
        return None
    first = min(bad, key=lambda rank: rank.non_finite_since)
    where = "all ranks" if len(bad) == len(ranks) else name_ranks((rank.rank for rank in bad), 4)
    skipped = ", so the scaler skips every step" if first.non_finite == "gradients" else ""
    since = f"since step {first.non_finite_since}" if first.non_finite_since else "since the start"
    return Note(Reason.NON_FINITE, f"The {first.non_finite} of {where} have been NaN or infinite {since}{skipped}")


def stays_non_finite(ranks: Sequence[RankSummary], is_final: bool) -> bool:
    """One model of a sweep may diverge, while the others are worth having."""
    stays = [bool(rank.non_finite) and (is_final or rank.stays_non_finite) for rank in ranks]
    return all(stays) if all(rank.is_alone for rank in ranks) else any(stays)


class NonFiniteRanks:
    """The first rank to report is seldom the only one, and must not be taken for the cause."""

    def __init__(self) -> None:
        self._since = math.inf

    def check(self, ranks: Sequence[RankSummary], now: float, is_final: bool) -> Note | None:
        note = non_finite(ranks)
        self._since = min(self._since, now) if note else math.inf
        is_complete = is_final or all(rank.non_finite for rank in ranks) or now >= self._since + _OTHERS_SECONDS
        return note if is_complete else None


def _odd_ranks(replicas: Sequence[RankSummary], taken: str) -> list[int]:
    """Those that differ from the median. Of two ranks, that is the second."""
    values = sorted(rank.checksums[taken] for rank in replicas)
    usual = replicas[0].checksums[taken] if len(values) == 2 else values[len(values) // 2]
    return [rank.rank for rank in replicas if abs(rank.checksums[taken] - usual) > _TOLERANCE]


def _group_of(rank: RankSummary) -> object:
    """Ranks with the very same gradients are replicas too: their script averages those by hand."""
    if rank.replicas is not None:
        return rank.replicas
    return tuple(rank.gradients) if len(set(rank.gradients) - {0.0}) >= 3 else None


class Replicas:
    """Compares the replicas of each model at the steps for which all of them have sent a checksum."""

    def __init__(self) -> None:
        self.is_certain = False  # of the last check's note
        self.began_apart = False
        self._first: dict[object, tuple[int, float]] = {}  # the steps taken and the time, when a group first differed
        self._averaging: set[object] = set()  # groups that have differed, and then agreed again

    def check(self, ranks: Sequence[RankSummary], now: float, is_final: bool) -> Note | None:
        groups: dict[object, list[RankSummary]] = collections.defaultdict(list)
        for rank in ranks:
            if (name := _group_of(rank)) is not None:
                groups[name].append(rank)
        found = [self._check(name, group, now, is_final) for name, group in groups.items() if len(group) > 1]
        note, self.is_certain = max(filter(None, found), key=lambda each: each[1], default=(None, False))
        return note

    def _check(self, name: object, group: list[RankSummary], now: float, is_final: bool) -> tuple[Note, bool] | None:
        common = set(group[0].checksums).intersection(*(rank.checksums for rank in group))
        latest, odd = 0, list[int]()
        for latest in sorted(int(taken) for taken in common if taken.isascii() and taken.isdecimal()):
            if odd := _odd_ranks(group, str(latest)) if str(latest) in common else []:
                self._first.setdefault(name, (latest, now))
            elif name in self._first and latest > self._first[name][0]:
                self._averaging.add(name)
        if not odd or name in self._averaging:
            return None
        (taken, since), bypasses_ddp = self._first[name], any(rank.bypasses_ddp for rank in group)
        if taken and group[0].replicas is None:  # without DDP, nothing says that they should stay equal
            return None
        # With a communication hook of the script's own, DDP's ranks may get different gradients.
        began_apart = not taken and all(len(set(each)) == 1 for each in zip(*(rank.gradients for rank in group)))
        self.began_apart |= began_apart and now > since  # not from one look, which may hold an earlier round's sums
        has_lasted = latest >= taken + _DRIFT_STEPS and (is_final or now >= since + _DRIFT_SECONDS)
        is_over = is_final or (latest >= taken + _LOCAL_STEPS and now >= since + _LOCAL_SECONDS)
        trains_apart = bypasses_ddp and is_over and not any(rank.shares_weights for rank in group)
        if not (has_lasted or (is_final and (began_apart or trains_apart))):
            return None
        return _describe(group, odd, taken, began_apart), began_apart or trains_apart


def _describe(group: list[RankSummary], odd: list[int], taken: int, began_apart: bool) -> Note:
    rest = name_ranks((rank.rank for rank in group if rank.rank not in set(odd)), 4)
    step = f"step {group[0].step - group[0].taken + taken}" + " or a little earlier" * (taken > 1)
    differ = f"The weights of {name_ranks(odd, 4)} have differed from those of {rest} since "
    differ += step if taken else "the start"
    if began_apart:
        return Note(Reason.DIFFERENT_START, differ)
    if any(rank.bypasses_ddp for rank in group):
        return Note(Reason.NO_GRADIENT_EXCHANGE, f"{differ}. The script never calls DDP, so no gradient is exchanged")
    return Note(Reason.REPLICAS_DIFFER, differ)
