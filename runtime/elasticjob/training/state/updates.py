"""Lets another thread take the state of a finished step, wherever the script's own thread is at that moment.

That thread may wait for ever in a collective. Usually none runs while the weights are updated, so it is enough to wait
for the update's end. Where one can, between two optimizers or in a closure, the update begins with a backup.
"""

from __future__ import annotations

import contextlib
import enum
import threading
import time
from collections.abc import Callable, Iterator

import torch

from elasticjob.training import gpu
from elasticjob.training.state.objects import MAIN, Objects, load_optimizer
from elasticjob.training.state.snapshot import Snapshot
from elasticjob.training.state.tree import NotHandedOver, Tree, map_tensors
from elasticjob.upstream import pytorch

_UPDATE_SECONDS = 10.0
_DEVICE_SECONDS = 5.0
_REST_OF_STEP_SECONDS = 0.25  # what follows the optimizer's step is quick, or else may wait for a lost peer


class _Phase(enum.Enum):
    AT_MARK = enum.auto()  # the state of the last mark is still there, perhaps in backups
    UPDATING = enum.auto()
    UPDATED = enum.auto()
    ALMOST_MARKED = enum.auto()  # as AT_MARK, but a better mark follows at once


def _address(tensor: torch.Tensor) -> tuple[object, ...]:
    return pytorch.local_part(tensor).data_ptr(), tensor.shape


class Updates:
    def __init__(self, objects: Objects, device: torch.device) -> None:
        self.snapshot = Snapshot(objects)
        self.is_closed = self._is_exiting = False
        self._objects, self._device = objects, device
        self._phase, self._changed = _Phase.AT_MARK, threading.Condition()
        self._is_device_done: Callable[[], bool] = lambda: True  # with the last update and the last snapshot
        self._updated: set[str] = set()  # the optimizers that have begun a step since the mark
        self._backups: dict[str, tuple[list[torch.Tensor], Tree]] = {}
        self._collectives = 0

    def _awaited(self) -> set[str]:
        """The optimizers that may still step before the next mark."""
        progress = self._objects.progress
        return {*(self._objects.optimizers if progress.each_step is None else progress.updating)} - self._updated

    def _watch_for_collectives(self) -> None:
        if len(self._objects.optimizers) > 1:
            before, self._collectives = self._collectives, pytorch.collectives_started()
            self._objects.progress.interleaves |= bool(self._updated) and before != self._collectives

    def begin(self, name: str | None = None, has_closure: bool = False) -> None:
        """`name` is that of the optimizer, or None if all of the state is about to be replaced."""
        gpu.wait(self._device)  # or the optimizer's kernels would be queued behind a collective that may never end
        objects, progress = self._objects, self._objects.progress
        with self._changed:
            self._changed.wait_for(lambda: not self.is_closed or self._phase is _Phase.UPDATING)  # or for ever
            if name is not None and name not in self._updated:
                self._watch_for_collectives()
                self._updated.add(name)
                progress.updating = sorted({*progress.updating, name})
                if has_closure or (progress.interleaves and self._awaited()):
                    weights = [parameter.detach().clone() for parameter in objects.optimized(name)]
                    saved = map_tensors(objects.optimizers[name].state_dict(), lambda _, tensor: tensor.clone())
                    self._backups[name] = weights, saved
            is_reversible = name is not None and self._updated <= self._backups.keys()
            self._phase = _Phase.AT_MARK if is_reversible else _Phase.UPDATING

    def end(self) -> None:
        self._is_device_done = gpu.record(self._device)
        with self._changed:
            self._phase = self._phase if self._awaited() else _Phase.UPDATED
            self._changed.notify_all()

    @property
    def has_begun(self) -> bool:
        return bool(self._updated)

    @contextlib.contextmanager
    def marking(self, has_rest: bool = False) -> Iterator[None]:
        """The body takes a snapshot. With `has_rest`, another mark follows, and a hand-over waits briefly for it."""
        with self._changed:
            if self._awaited():
                self._watch_for_collectives()
            yield
            self._is_device_done, self._updated, self._backups = gpu.record(self._device), set(), {}
            self._phase = _Phase.ALMOST_MARKED if has_rest else _Phase.AT_MARK
            self._changed.notify_all()

    @torch.no_grad()
    def undo(self) -> None:
        """Returns the live objects to the last mark."""
        with self.marking():
            for name, (weights, saved) in self._backups.items():
                load_optimizer(self._objects.optimizers[name], saved)
                for parameter, values in zip(self._objects.optimized(name), weights):
                    parameter.copy_(values)
            self.snapshot.put_back()

    def on_exit(self) -> None:
        """No update will end any more."""
        with self._changed:
            self._is_exiting = True
            self._changed.notify_all()

    @contextlib.contextmanager
    def last_finished(self, is_in_doubt: Callable[[], bool], is_after_loop: bool) -> Iterator[Tree]:
        """Yields the state of the last finished step, and lets no further step begin."""
        with self._changed:
            self.is_closed = True
            self._changed.wait_for(lambda: self._is_exiting or self._phase is not _Phase.UPDATING, _UPDATE_SECONDS)
            self._changed.wait_for(lambda: self._is_exiting or self._phase is _Phase.AT_MARK, _REST_OF_STEP_SECONDS)
            if self._phase is _Phase.UPDATING:
                raise NotHandedOver("the round ended in the middle of an update of the weights")
            deadline = time.monotonic() + _DEVICE_SECONDS
            while not self._is_device_done():
                if time.monotonic() > deadline:
                    raise NotHandedOver(
                        "the GPU had not finished the last step, probably because a collective was stuck"
                    )
                time.sleep(0.005)
            with gpu.other_stream(self._device):
                is_updated = self._phase is _Phase.UPDATED
                yield self.snapshot.tree_after_update(is_in_doubt()) if is_updated else self._at_mark(is_after_loop)

    def _at_mark(self, is_after_loop: bool) -> Tree:
        objects, snapshot = self._objects, self.snapshot
        if not self._backups and (snapshot.have_weights_changed() if is_after_loop else snapshot.are_weights_swapped()):
            raise NotHandedOver("the script has changed the weights since its last step, as to load the best ones")
        live, before = objects.tree(), dict[object, torch.Tensor]()
        for name, (weights, saved) in self._backups.items():
            before.update(zip(map(_address, objects.optimized(name)), weights))
            (live if name == MAIN else live["extra"])["optimizer" if name == MAIN else name] = saved
        return snapshot.tree(map_tensors(live, lambda _, it: before.get(_address(it), it)) if before else live)
