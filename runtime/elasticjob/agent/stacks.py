"""Reads faulthandler's dump of a process."""

from __future__ import annotations

import re

from elasticjob.protocol.frames import Frame, own_frames, trace_of
from elasticjob.protocol.messages import Stack

_FRAME = re.compile(r'\s+File "(.*)", line (\S+) in (.*)')


def parse_stack(rank: int, dump: list[str]) -> Stack:
    """The main thread's innermost user frames, from the latest dump."""
    frames: list[Frame] = []
    for line in dump:
        if "(most recent call first)" in line:
            frames = []
        elif frame := _FRAME.match(line):
            frames.append((frame[1], frame[2], frame[3]))
    in_torch = bool(frames) and "/torch/" in frames[0][0]
    return Stack(rank, own_frames(frames) or ["(no Python stack)"], in_torch, trace=trace_of(frames))
