"""Tells whether a script is still inside the loop in which its optimizer steps."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterable
from types import CodeType, FrameType

Place = tuple[CodeType, int]  # a function, and the offset of an instruction in it


def places_of(frames: Iterable[FrameType]) -> list[Place]:
    return [(frame.f_code, frame.f_lasti) for frame in frames]


@functools.lru_cache(maxsize=64)
def _loops_around(code: CodeType, offset: int) -> list[range]:
    """Their offsets, innermost first. A loop is known by the jumps back to its start."""
    ends: dict[int, int] = {}
    for instruction in dis.get_instructions(code):
        is_loop = "JUMP" in instruction.opname and "NO_INTERRUPT" not in instruction.opname
        if is_loop and instruction.argval <= instruction.offset:
            ends[instruction.argval] = instruction.offset
    return sorted((range(start, end + 1) for start, end in ends.items() if start <= offset <= end), key=len)


def loops_left(at_a_step: list[Place], now: list[Place]) -> list[bool]:
    """For each loop around the step, whether the script has left it. That list and both stacks are innermost first."""
    return [
        not any(other is code and at in loop for other, at in now)
        for code, offset in at_a_step
        if "/torch/" not in code.co_filename
        for loop in _loops_around(code, offset)
    ]
