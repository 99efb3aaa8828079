"""What a frame's instructions tell about the loops of a script."""

from __future__ import annotations

import dis
import itertools
from collections.abc import Iterable
from types import FrameType


def loop_variables(frame: FrameType) -> list[str]:
    """The names that the `for` loops around the frame's present instruction assign."""
    instructions, names = list(dis.get_instructions(frame.f_code)), list[str]()
    for index, loop in enumerate(instructions):
        if loop.opname == "FOR_ITER" and loop.offset < frame.f_lasti < loop.argval:
            targets = itertools.takewhile(
                lambda each: each.opname.startswith(("STORE_", "UNPACK_", "EXTENDED_")), instructions[index + 1 :]
            )
            for target in filter(lambda each: each.opname.startswith("STORE_"), targets):
                is_pair = isinstance(target.argval, tuple)  # from Python 3.13 on, one instruction may do two things
                names += target.argval[: target.opname.count("STORE_")] if is_pair else [target.argval]
    return names


def loops_around(frame: FrameType) -> int:
    """How many `for` loops the frame's present instruction is in."""
    loops = (each for each in dis.get_instructions(frame.f_code) if each.opname == "FOR_ITER")
    return sum(loop.offset < frame.f_lasti < loop.argval for loop in loops)


def is_leaving_a_loop(callers: Iterable[FrameType]) -> bool:
    """While Python closes a loop's generator: whether `break` or `return` has dropped it, and not an error.

    Only those two drop it with an instruction of its own. Generators around it, such as tqdm's, are closed first.
    """
    instructions = (dis.opname[frame.f_code.co_code[max(frame.f_lasti, 0)]] for frame in callers)
    return next((name for name in instructions if not name.startswith(("YIELD", "RESUME"))), "") in (
        "POP_TOP",
        "POP_ITER",
    )
