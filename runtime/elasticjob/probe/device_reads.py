"""Reads small tensors without waiting for a GPU. Their values arrive later, in order."""

from __future__ import annotations

import collections
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

Tag = TypeVar("Tag")


class DeviceReads(Generic[Tag]):
    def __init__(self, most: int) -> None:
        self._pending: collections.deque[tuple[Tag, Any, Any]] = collections.deque(maxlen=most)

    def begin(self, tag: Tag, tensors: Sequence[Any]) -> None:
        """The tensors have one dimension, and are on one device. Only CPUs and CUDA are read."""
        torch = sys.modules["torch"]
        if tensors[0].is_cpu:
            self._pending.append((tag, [value for tensor in tensors for value in tensor.tolist()], None))
        elif tensors[0].is_cuda and not torch.cuda.is_current_stream_capturing():
            values = torch.cat([tensor.float() for tensor in tensors]).to("cpu", non_blocking=True)
            self._pending.append((tag, values, torch.cuda.current_stream(tensors[0].device).record_event()))

    def wait(self, seconds: float) -> None:
        """A GPU that is stuck in a collective never answers."""
        deadline = time.monotonic() + seconds
        while any(event and not event.query() for _, _, event in list(self._pending)) and time.monotonic() < deadline:
            time.sleep(0.001)

    def arrived(self) -> Iterator[tuple[Tag, list[float]]]:
        while self._pending and (self._pending[0][2] is None or self._pending[0][2].query()):
            tag, values, event = self._pending.popleft()
            yield tag, values.tolist() if event else values
