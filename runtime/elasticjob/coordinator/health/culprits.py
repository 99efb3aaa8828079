"""Finds the rank that the others wait for. A rank that waits, or that has timed out, is a victim."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from elasticjob.coordinator.health.stack_listing import apart_from, inside, list_stacks, name_ranks, rarest_first
from elasticjob.protocol.messages import FINISHED_FRAME, NO_ANSWER_FRAME, Stack
from elasticjob.protocol.reasons import Reason
from elasticjob.protocol.summaries import Collective

_SAME_SIZE_KINDS = ("all_reduce", "broadcast", "all_gather", "reduce", "all_gather_base", "reduce_scatter_base")


class Culprit(NamedTuple):
    rank: int
    reason: Reason | None  # None if the stacks show only that it differs
    sentence: str


def _who(stacks: Sequence[Stack], verb: str) -> str:
    """The verb is given for one rank and for several, as in "is/are"."""
    return f"{name_ranks((stack.rank for stack in stacks), 4)} {verb.split('/')[-(len(stacks) > 1)]}"


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _at(line: str) -> str:
    return f" at {line.rpartition('/')[2].partition(' in ')[0]}" if line and line[0] != "(" else ""


def _call(collective: Collective) -> str:
    return f"{collective.kind}{_at(collective.line)}"


def _awaited(stack: Stack) -> Collective | None:
    unfinished = next((each for each in stack.collectives if not each.is_finished), None)
    return unfinished or (
        stack.collectives[-1] if stack.is_waiting and stack.has_failed and stack.collectives else None
    )


def _where(stack: Stack) -> str:
    awaited = _awaited(stack)
    return f" in {_call(awaited)}" if awaited else _at(stack.frames[0] if stack.frames else "")


def _left_early(odd: list[Stack], others: list[Stack]) -> Culprit | None:
    """Rank 0 seldom has the least data, and often has work of its own after an epoch."""
    has_finished = odd[0].frames == [FINISHED_FRAME]
    has_left = odd[0].step > 0 and (has_finished or (odd[0].has_left_loop and (odd[0].rank or odd[0].is_waiting)))
    if not has_left or any(stack.has_left_loop for stack in others):
        return None
    then = "and finished" if has_finished else f"and is now{_where(odd[0])}"
    left = f"{_who(odd, 'left')} the training loop after {odd[0].step} steps, {then}"
    going_on = f"{_who(others, 'began')} step {others[0].step + 1} and waited{_where(others[0])}"
    sentence, (fewer, more) = _sentence(f"{left}, but {going_on}"), (odd[0].epoch_length, others[0].epoch_length)
    if 0 < fewer < more:
        return Culprit(odd[0].rank, Reason.UNEVEN_DATA, f"{sentence} Their loaders have {fewer} and {more} batches.")
    return Culprit(odd[0].rank, Reason.LEFT_EARLY, sentence)


def _mismatch(stacks: Sequence[Stack]) -> Culprit | None:
    """The odd call is one that is new to its rank, or else the one that the fewest ranks have made."""
    calls: dict[tuple[str, int], list[tuple[Stack, Collective]]] = collections.defaultdict(list)
    for stack in stacks:
        for each in stack.collectives:
            calls[each.group, each.number].append((stack, each))
    for _, made in sorted(calls.items()):
        if all(each.is_finished for _, each in made):
            continue
        alike: dict[tuple[str, str], list[tuple[Stack, Collective]]] = collections.defaultdict(list)
        for stack, each in made:
            alike[each.kind, each.sizes if each.kind in _SAME_SIZE_KINDS else ""].append((stack, each))
        if len(alike) > 1:
            sides = sorted(alike.values(), key=lambda side: (side[0][1].is_usual, len(side), -side[0][0].rank))
            return _describe_mismatch(sides[0], sides[-1])
    return None


def _describe_mismatch(odd_side: list[tuple[Stack, Collective]], usual_side: list[tuple[Stack, Collective]]) -> Culprit:
    odd, others = [stack for stack, _ in odd_side], [stack for stack, _ in usual_side]
    theirs, usual = odd_side[0][1], usual_side[0][1]
    # A rank that has only gone on to its next step makes a call that is usual for it.
    if early := _left_early(odd, others) or (_left_early(others, odd) if theirs.is_usual else None):
        return early
    if alone := _called_alone(odd, theirs, others, usual) or _called_alone(others, usual, odd, theirs):
        return alone
    if (theirs.kind, theirs.line) == (usual.kind, usual.line) or (theirs.kind == usual.kind and not usual.is_usual):
        sizes = (
            f"{_who(odd, 'passed')} size {theirs.sizes} to {_call(theirs)}, but {_who(others, 'passed')} {usual.sizes}"
        )
        return Culprit(odd[0].rank, Reason.SIZE_MISMATCH, _sentence(sizes))
    awaited, other = _call(usual) + _origin(others[0], odd[0]), _call(theirs) + _origin(odd[0], others[0])
    missed = f"{_who(odd, 'did')} not enter the {awaited}, in which {_who(others, 'waited')}"
    return Culprit(odd[0].rank, Reason.COLLECTIVE_MISMATCH, _sentence(f"{missed}, but went on to {other}"))


def _origin(stack: Stack, other: Stack) -> str:
    """Under a framework, the user's own line may be one that both ranks are in, such as trainer.fit."""
    apart = apart_from([other], stack) if set(stack.frames[:1]) <= set(other.frames) else []
    return f" (from {apart[-1]})" if apart else ""


def _called_alone(callers: list[Stack], call: Collective, others: list[Stack], awaited: Collective) -> Culprit | None:
    is_in_ddp = any(frame.startswith("torch/nn/parallel/distributed.py") for frame in inside(callers[0]))
    is_forward = is_in_ddp and not any(frame.endswith(" in __init__") for frame in inside(callers[0]))
    if not (is_forward and (call.kind, awaited.kind) == ("broadcast", "barrier")):
        return None
    called = f"{_who(callers, 'called')} the DDP model{_at(call.line)}, which broadcasts its buffers"
    sentence = _sentence(f"{called}, while {_who(others, 'waited')} in {_call(awaited)}")
    return Culprit(callers[0].rank, Reason.MODEL_CALLED_ALONE, sentence)


def _absent(stacks: Sequence[Stack]) -> Culprit | None:
    waiting = [stack for stack in stacks if stack.is_waiting]
    absent = [stack for stack in stacks if not stack.is_waiting and stack.frames != [NO_ANSWER_FRAME]]
    if not (waiting and absent):
        return None
    odd = rarest_first(absent)[0]
    where = "had finished" if odd[0].frames == [FINISHED_FRAME] else f"was at {odd[0].frames[0].rpartition('/')[2]}"
    late = f"{_who(waiting, 'waited')}{_where(waiting[0])} for {name_ranks(s.rank for s in odd)}, which {where}"
    if any(frame.startswith("torch/utils/data/dataloader.py") for frame in inside(odd[0])[:1]):
        return Culprit(odd[0].rank, Reason.WAITED_FOR_DATA, _sentence(f"{late}, waiting for its DataLoader"))
    return _left_early(odd, waiting) or Culprit(odd[0].rank, Reason.WAITED_FOR_RANK, _sentence(late))


def find_culprit(stacks: Sequence[Stack]) -> Culprit:
    """There is at least one stack."""
    if culprit := _mismatch(stacks) or _absent(stacks):
        return culprit
    odd, *others = rarest_first(stacks)
    rank = odd[0].rank
    return Culprit(
        rank, None, f"Rank {rank} differs from the others." if others else "All ranks are at the same place."
    )


def describe(culprit: Culprit, stacks: Sequence[Stack]) -> str:
    return f"{culprit.sentence}\n{list_stacks(stacks, culprit.rank)}"
