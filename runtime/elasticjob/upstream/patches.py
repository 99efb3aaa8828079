"""Ways to wrap another library's function or method. Each returns what takes the wrapper off again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any


def around_each_call(owner: Any, name: str, wrapper: Callable[..., object]) -> Callable[[], None]:
    """`wrapper` gets the original, and then the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    if isinstance(owner, ModuleType):
        call.__module__ = owner.__name__  # where pickle looks for it
    setattr(owner, name, call)
    return lambda: setattr(owner, name, original) if getattr(owner, name) is call else None


@contextlib.contextmanager
def around_calls(instance: Any, name: str, wrapper: Callable[..., object]) -> Iterator[None]:
    """For a while, on one object."""
    own = {name: vars(instance)[name]} if name in vars(instance) else {}
    around_each_call(instance, name, wrapper)
    try:
        yield
    finally:
        delattr(instance, name)
        vars(instance).update(own)


@contextlib.contextmanager
def overriding(instance: Any, **values: object) -> Iterator[None]:
    """For a while, the object's properties of those names have these values."""
    kind: Any = type(instance)
    instance.__class__ = _with_values(kind, tuple(values.items()))
    try:
        yield
    finally:
        instance.__class__ = kind


@functools.cache
def _with_values(kind: type, values: tuple[tuple[str, object], ...]) -> type:
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, **dict(values)})


def after_each_call(owner: Any, name: str, action: Callable[..., object]) -> Callable[[], None]:
    """`action` gets the arguments."""

    def call_and_act(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        action(*args, **kwargs)
        return result

    return around_each_call(owner, name, call_and_act)
