"""The private names of torch that show where a process looks for its group, and whether it still waits in one."""

from __future__ import annotations

import json
from collections.abc import Callable
from types import ModuleType
from typing import Any

from elasticjob.protocol.summaries import Meeting
from elasticjob.upstream import pytorch
from elasticjob.upstream.patches import around_each_call


def before_each_meeting(rendezvous_module: ModuleType, action: Callable[[Meeting], None]) -> None:
    def note(create: Any, /, *args: Any, **kwargs: Any) -> object:
        if [type(each) for each in args[:4]] == [str, int, int, int]:
            action(Meeting(*args[:4]))
        return create(*args, **kwargs)

    if pytorch.LIBRARY.allows("naming ranks that cannot meet", ["_create_c10d_store"], rendezvous_module):
        around_each_call(rendezvous_module, "_create_c10d_store", note)


def has_unfinished_collective() -> bool:
    """It reads all of the flight recorder's entries, which takes far longer than reading its counters."""
    entries = [
        entry for dump in pytorch._recorder("_json") for entry in json.loads(dump(True, False)).get("entries", [])
    ]
    return not entries or not all(entry.get("retired") for entry in entries)
