"""The places that may hold a training's state: the other ranks, the pods' memory, and the disk."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from elasticjob.training.group.process_group import ProcessGroup
from elasticjob.training.state.tree import Tree


class Version(NamedTuple):
    step: int = -1
    marks: int = 0

    @classmethod
    def of(cls, tree: Tree | None) -> Version:
        return cls(tree["step"], tree.get("marks", 0)) if tree else cls()


NOTHING = Version()


class Store(Protocol):
    """Each is for one training."""

    def newest(self, group: ProcessGroup, above: Version) -> Version:
        """Call it on every rank. A store need not look at what is not newer than `above`."""

    def read(self, group: ProcessGroup) -> Tree | None:
        """The newest tree. Call it on every rank: a rank that gets none must get it from its peers."""

    def write(self, tree: Tree, group: ProcessGroup) -> object: ...


def with_newest(stores: Iterable[Store], group: ProcessGroup) -> Store | None:
    """Of two that hold the same version, the earlier one."""
    best, chosen = NOTHING, None
    for store in stores:
        if (version := store.newest(group, best)) > best:
            best, chosen = version, store
    return chosen
