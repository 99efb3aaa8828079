"""The private names of Hugging Face's streaming datasets."""

from __future__ import annotations

from typing import Any

from elasticjob.upstream.support import Library

LIBRARY = Library("datasets", "5.2", "5.2")
_WAS_SPLIT = "_elasticjob_was_split"


def is_stream(dataset: object) -> bool:
    return any(kind.__module__ == "datasets.iterable_dataset" for kind in type(dataset).__mro__)


def why_unsupported(stream: object) -> str:
    return LIBRARY.why_not(["_ex_iterable", "_distributed", "_starting_state_dict"], stream)


def has_shuffle_buffer(stream: Any) -> bool:
    """Its state leaves the buffer's samples out, so they would be lost."""
    stages = [stream._ex_iterable]
    for stage in stages:
        stages += filter(None, [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", [])])
    return any(hasattr(stage, "buffer_size") for stage in stages)


def undo_split_by_node(stream: Any) -> bool:
    """Returns whether the script had split it."""
    vars(stream).setdefault(_WAS_SPLIT, stream._distributed is not None)
    stream._distributed = None
    return bool(vars(stream)[_WAS_SPLIT])


def forget_loaded_state(stream: Any) -> None:
    """Or the next epoch would begin at that place too."""
    stream._starting_state_dict = None
