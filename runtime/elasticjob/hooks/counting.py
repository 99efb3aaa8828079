"""Finds what stands around the iterator that is running, and sets the count of an `enumerate`, as no call can."""

from __future__ import annotations

import ctypes
import gc
import inspect
import itertools
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from elasticjob.hooks.installed import callers, module_of

_ONE_FOR_ONE = ("tqdm", "rich.progress", "elasticjob")  # whose generators yield each item that they get
_BUILT_IN = (zip, map, tuple)  # the last holds the iterators of the first two


def _generators_in(items: object) -> Iterator[Any]:
    if inspect.isgenerator(items):
        yield items
    elif type(items) in _BUILT_IN or type(items).__name__ == "islice":
        for inner in gc.get_referents(items):
            yield from _generators_in(inner)


def _passes_items_on(frame: FrameType) -> bool:
    return module_of(frame).startswith(_ONE_FOR_ONE)


def wrapper_around(frame: FrameType) -> CodeType | None:
    """The code that takes a running generator's items, if that may be an iterator itself."""
    taker = next(itertools.filterfalse(_passes_items_on, callers(frame))).f_code
    is_iterator = taker.co_flags & inspect.CO_GENERATOR or taker.co_name in ("__next__", "__iter__", "__init__")
    return taker if is_iterator or threading.current_thread() is not threading.main_thread() else None


def enumerate_around(frame: FrameType) -> Any:
    """`frame` is that of a running generator. The result must not be kept: it would keep that generator alive."""
    frames = list(itertools.takewhile(_passes_items_on, callers(frame)))
    for generation in range(3):  # it is young, and the oldest generation is large
        for each in gc.get_objects(generation):
            if type(each) is enumerate and any(it.gi_frame in frames for it in _generators_in(each.__reduce__()[1][0])):
                return each
    return None


def count_of(counter: Any) -> int:
    """The number that the item on its way will get."""
    return int(counter.__reduce__()[1][1])


def set_count(counter: Any, count: int) -> bool:
    """Returns False, and changes nothing, if this Python keeps the count elsewhere."""
    field = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    if field.value != count_of(counter):
        return False
    field.value = count
    return True
