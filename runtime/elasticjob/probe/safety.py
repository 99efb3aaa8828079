"""Watching must never harm training, so its first error turns it off. So does ELASTICJOB_WATCH=0."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

is_off = False


def safely(watch: Callable[..., Result]) -> Callable[..., Result | None]:
    """The function returns None once watching is off."""

    @functools.wraps(watch)
    def call(*args: Any, **kwargs: Any) -> Result | None:
        global is_off
        try:
            return None if is_off else watch(*args, **kwargs)
        except Exception as error:
            is_off = True
            with contextlib.suppress(OSError, ValueError):
                sys.stderr.write(f"elasticjob: this process is no longer watched, after {error!r}. Training goes on\n")
            return None

    return call
