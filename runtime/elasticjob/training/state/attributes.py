"""The state of a script's object that has no `state_dict`: the plain attributes that have changed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

_SCALARS = (bool, int, float, str, type(None))
_LONGEST_LIST = 1000
_UNSET = object()


def _is_plain(value: object) -> bool:
    if type(value) is list:
        return len(value) <= _LONGEST_LIST and all(type(item) in _SCALARS for item in value)
    return type(value) in _SCALARS


def _copied(value: Any) -> Any:
    """NumPy's float is one of Python's too."""
    return float(value) if isinstance(value, float) else value[:] if type(value) is list else value


class Attributes:
    def __init__(self, owner: object) -> None:
        self._own = getattr(owner, "__dict__", {})
        self._first = {name: _copied(value) if _is_plain(value) else value for name, value in self._own.items()}

    def changed(self, all_or_none: bool = False) -> dict[str, Any]:
        """With `all_or_none`, none if another kind of value has changed too: a flag may say that a file is open."""
        found = {}
        for name, value in self._own.items():
            if value is not (first := self._first.get(name, _UNSET)):
                if not _is_plain(value := _copied(value)):
                    if all_or_none:
                        return {}
                elif not _is_plain(first) or value != first:
                    found[name] = value
        return found

    def restore(self, changed: dict[str, Any]) -> None:
        first = {name: self._first[name] for name in self.changed() if name in self._first}
        self._own.update({name: _copied(value) for name, value in {**first, **changed}.items()})


class Callbacks:
    """The script's own callbacks, which a framework does not save."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self._saved = saved
        self._kept: dict[str, Attributes] | None = None

    def begin(self, callbacks: Iterable[object]) -> None:
        """Call it once they have set themselves up."""
        self._kept = {f"{place} {type(each).__name__}": Attributes(each) for place, each in enumerate(callbacks)}
        for name, attributes in self._kept.items():
            attributes.restore(self._saved.get(name, {}))

    def state(self) -> dict[str, Any]:
        if self._kept is None:
            return self._saved
        return {name: changed for name, each in self._kept.items() if (changed := each.changed(all_or_none=True))}
