"""Checks that a library has the private names that one of our features needs."""

from __future__ import annotations

import sys
from collections.abc import Sequence


class Unsupported(RuntimeError):
    """A library lacks names that a feature needs. The text says which."""


class Library:
    def __init__(self, module: str, oldest: str, newest: str) -> None:
        """The two releases are the ends of the range that the tests run."""
        self.module, self.oldest, self.newest = module, oldest, newest

    def why_not(self, names: Sequence[str], owner: object = None) -> str:
        """Empty if all names are there. Each is "module:attribute.attribute", or else an attribute path of `owner`."""
        if not (missing := [name.rpartition(":")[2] for name in names if not _exists(name, owner)]):
            return ""
        version = getattr(sys.modules.get(self.module), "__version__", "")
        lacks = f"{self.module} {version} lacks {', '.join(missing)}"
        return f"{lacks}. ElasticJob is tested with {self.module} {self.oldest} to {self.newest}"

    def require(self, names: Sequence[str], owner: object = None) -> None:
        if why := self.why_not(names, owner):
            raise Unsupported(why)

    def allows(self, feature: str, names: Sequence[str], owner: object = None) -> bool:
        """For a feature that a job can do without. If it must stay off, the log says so."""
        if why := self.why_not(names, owner):
            sys.stderr.write(f"elasticjob: {feature} is off, because {why}\n")
        return not why


def _is_set_by_init(kind: object, attribute: str) -> bool:
    """So that an attribute of a class's objects can be checked before there is one."""
    import inspect

    inits = (
        inspect.unwrap(vars(base)["__init__"]) for base in getattr(kind, "__mro__", ()) if "__init__" in vars(base)
    )
    return any(attribute in init.__code__.co_names for init in inits if hasattr(init, "__code__"))


def _exists(name: str, owner: object) -> bool:
    module, _, path = name.rpartition(":")
    try:
        found = __import__(module, fromlist=["_"]) if module else owner
        *parents, last = path.split(".")
        for attribute in parents:
            found = getattr(found, attribute)
        return hasattr(found, last) or _is_set_by_init(found, last)
    except (ImportError, AttributeError):
        return False
