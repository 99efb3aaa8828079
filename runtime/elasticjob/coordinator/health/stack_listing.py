"""Lists the ranks' stacks, with those that are alike as one. The rarest comes first."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from elasticjob.protocol.messages import Stack
from elasticjob.protocol.text import name_some

_GROUPS_SHOWN = 4
_DEEPEST_SHOWN, _OUTERMOST_SHOWN = 2, 2  # of a library's frames


def name_ranks(ranks: Iterable[int], most: int = 8) -> str:
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"rank{'s' * (len(numbers) > 1)} {name_some(numbers, most)}"


def _blame_order(stack: Stack) -> tuple[bool, bool, int]:
    """Breaks ties. A rank inside torch waits for one that is outside, and a rank with a stack is better evidence."""
    return stack.in_torch, all(frame.startswith("(") for frame in stack.frames), stack.rank


def inside(stack: Stack) -> list[str]:
    """The frames of libraries that are deeper than any of the user's own."""
    return list(itertools.takewhile(lambda frame: frame not in stack.frames, stack.trace))


def apart_from(others: Iterable[Stack], stack: Stack) -> list[str]:
    """Those of them that lie in files which the others are not in. The last is where this rank went its own way."""
    files = {frame.partition(":")[0] for other in others for frame in other.trace}
    return [frame for frame in inside(stack) if frame.partition(":")[0] not in files]


def _shown(stack: Stack, others: Sequence[Stack]) -> list[str]:
    frames = inside(stack)
    chosen = {*frames[:_DEEPEST_SHOWN], *(apart_from(others, stack) or frames)[-_OUTERMOST_SHOWN:]}
    return [*(frame for frame in dict.fromkeys(frames) if frame in chosen), *stack.frames]


def rarest_first(stacks: Iterable[Stack]) -> list[list[Stack]]:
    alike: dict[tuple[str, ...], list[Stack]] = {}
    for stack in stacks:
        alike.setdefault((*inside(stack), *stack.frames), []).append(stack)
    return sorted(alike.values(), key=lambda group: (len(group), _blame_order(group[0])))


def list_stacks(stacks: Iterable[Stack], first_rank: int) -> str:
    groups = sorted(rarest_first(stacks), key=lambda group: all(stack.rank != first_rank for stack in group))
    lines = []
    for group in groups[:_GROUPS_SHOWN]:
        frames = _shown(group[0], [other[0] for other in groups[:_GROUPS_SHOWN] if other is not group])
        lines.append("\n  ".join([f"{name_ranks(stack.rank for stack in group)}:", *frames]))
    return "\n".join(lines)
