"""Picks the lines of a stack that are worth showing."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

from elasticjob.protocol.text import shorten

Frame = tuple[str, object, str]  # the file, the line and the function

_PACKAGE = re.compile(r".*/(?:site|dist)-packages/")
_OURS = r"/elasticjob/(training|probe|upstream|safeguards|hooks)/"
_LIBRARY = re.compile(rf"/(site|dist)-packages/|/lib/python3\.\d+/|{_OURS}|^<frozen ")
_TRACEBACK_LINE = re.compile(r'File "([^"\n]*)", line (\d+)')
_FRAMES_KEPT, _TRACE_KEPT = 5, 40


def is_own(file: str) -> bool:
    return not _LIBRARY.search(file)


def own_lines(traceback: str) -> list[tuple[str, str]]:
    """The user's files and lines in that text, innermost last."""
    return [(file, line) for file, line in _TRACEBACK_LINE.findall(traceback) if is_own(file)]


def _text(frame: Frame) -> str:
    return shorten("{}:{} in {}".format(*frame), 200)


def own_frames(frames: Iterable[Frame]) -> list[str]:
    """Innermost first, as they are given. A script that is installed as a package has only library frames."""
    frames = list(frames)
    own = [frame for frame in frames if is_own(frame[0])] or frames
    return [_text(frame) for frame in own[:_FRAMES_KEPT]]


def trace_of(frames: Iterable[Frame]) -> list[str]:
    """The user's frames, and each frame by which the stack enters another file of a package. Innermost first."""
    trace: list[str] = []
    for file, of_file in itertools.groupby(frames, key=lambda frame: frame[0]):
        if is_own(file):
            trace += map(_text, of_file)
        elif _PACKAGE.match(file) and not re.search(_OURS, file):
            *_, (_, line, function) = of_file
            trace.append(_text((_PACKAGE.sub("", file), line, function)))
    return trace[:_TRACE_KEPT]
