"""The loops of `run.track`. The script keeps its own step, which ends with the item in which its optimizer steps."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from elasticjob.protocol.reasons import Reason, with_reason
from elasticjob.training.adapters.own_loop import OwnLoop
from elasticjob.training.data import cursor_for
from elasticjob.training.data.cursor import Cursor, Reader, is_same_item
from elasticjob.training.session import Session, Tree, warn
from elasticjob.upstream import pytorch

Item = TypeVar("Item")


class Tracked(Generic[Item]):
    def __init__(self, tracker: Tracker, items: Iterable[Item]) -> None:
        self._tracker, self._items = tracker, items

    def __iter__(self) -> Iterator[Item]:
        return self._tracker.iterate(self._items)

    def __len__(self) -> int:
        return len(self._items)  # type: ignore[arg-type]


@dataclasses.dataclass
class _Loop:
    number: int  # among the loops in one turn of the loop around it
    cursor: Cursor
    before: Tree  # its position before the current item
    inner_loops: int = 0
    ends_together: bool = False  # an inner loop of this turn takes steps, equally many on every rank


class Tracker(OwnLoop):
    in_place = "ddp"
    has_own_checkpoints = counts_updates = True

    def __init__(self, session: Session, model: torch.nn.Module) -> None:
        super().__init__(session, model)
        self._loops: list[_Loop] = []  # outermost first
        self._outer_loops = 0
        self._to_resume: list[Tree] = []  # the saved loops, until the innermost has been entered again
        self._is_moving = False  # they are from another rank, which may have been in a later turn
        self._epochs: dict[str, int] = {}  # of the inner loops whose loaders count their own, as of their last opening
        self._restored_epochs: dict[str, int] = {}
        self._collectives = -1
        self._range, self._stepped_in_turn = range(0), False

    def check(self) -> None:
        if not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") != "1":
            message = "run.track needs a process group: call init_process_group, and wrap the model in DDP or FSDP2"
            raise with_reason(RuntimeError(f"each process would train alone. {message}"), Reason.LONE_WORLD)

    def mark(self) -> Tree:
        positions = [*(loop.before for loop in self._loops[:-1]), self._loops[-1].cursor.position()]
        loops = [{"number": loop.number, "position": at} for loop, at in zip(self._loops, positions)]
        return {"loops": loops, "epochs": self._epochs}

    def _take_saved_loops(self) -> None:
        self._to_resume, epochs = self.session.own.get("loops", []), self.session.own.get("epochs", {})
        self._epochs, self._restored_epochs = dict(epochs), dict(epochs)

    def is_past(self, tree: Tree) -> bool:
        loops = (tree.get("ranks") or [{}])[0].get("loops", [])
        return any(self._first_cursor.starts_after(loop["position"]) for loop in loops[:1])

    def iterate(self, items: Iterable[Item]) -> Iterator[Item]:
        session, depth, cursor = self.session, len(self._loops), cursor_for(items)
        if not session.has_resumed:
            self._first_cursor = cursor
            self.resume()
            self._take_saved_loops()
        number, saved = self._next_number(), self._to_resume[depth] if depth < len(self._to_resume) else None
        if saved and not depth and session.has_stopped and number == saved["number"]:
            self._to_resume = []
            with self.outermost_loop():
                return
        if (self._is_moving and depth) or (saved and number < saved["number"]):
            return
        if not saved or number > saved["number"]:
            saved, self._to_resume = None, []
        if not depth:
            self._range, self._is_moving = items if isinstance(items, range) else range(0), False
        self._loops.append(loop := _Loop(number, cursor, {}))
        try:
            with contextlib.nullcontext() if depth else self.outermost_loop():
                session.enter_loop(self._why_not_in_place(cursor, is_inner=depth > 0))
                yield from self._items(loop, saved and saved["position"])
        finally:
            if loop in self._loops[depth : depth + 1]:
                del self._loops[depth:]

    def _next_number(self) -> int:
        if self._loops:
            self._loops[-1].inner_loops += 1
            return self._loops[-1].inner_loops
        self._outer_loops += 1
        return self._outer_loops

    def _why_not_in_place(self, cursor: Cursor, is_inner: bool) -> str:
        """A new process runs the start of an outer loop's turn alone, while the others wait in the inner loop."""
        before, self._collectives = self._collectives, -1
        has_run_one = is_inner and 0 <= before != pytorch.collectives_started()
        return "the script runs a collective between its loops" if has_run_one else cursor.why_not_in_place

    def _items(self, loop: _Loop, position: Tree | None) -> Iterator[Any]:
        session, cursor, depth = self.session, loop.cursor, len(self._loops)
        items, is_empty = self._open(cursor, position), position is not None
        # A later loop of a turn, such as a validation, belongs to the turn's tail until it takes a step.
        must_mark = position is None and (depth == 1 or loop.number == 1)
        while True:
            if not self._to_resume:
                self._between_items(loop, must_mark)
            if self._is_moving:
                if not self._is_in_saved_turn():
                    return
                self._is_moving = False
                items = self._open(cursor, self._to_resume[depth - 1]["position"])
            loop.before, loop.inner_loops, loop.ends_together = cursor.position(), 0, False
            try:
                item = next(items)
            except StopIteration:
                self._to_resume = []
                if session.has_failed:
                    continue
                self.is_in_tail = depth == 2
                if is_empty:
                    session.explain_unset_variables()
                return
            self.is_in_tail = False
            self._collectives = pytorch.collectives_started() if session.is_in_place else -1
            with pytorch.scaled_backward(cursor.weight):
                yield item
            del self._loops[depth:]  # an inner loop that the script has left may still be alive
            self._to_resume, is_empty = self._to_resume if self._is_moving else [], False
            must_mark = loop.inner_loops > 0 or session.has_updated
            if depth == 1 and type(item) is int:
                self._foresee_last_step(item)

    def _open(self, cursor: Cursor, position: Tree | None) -> Iterator[Any]:
        session = self.session
        place = " ".join(str(loop.number) for loop in self._loops[1:])
        if (epoch := self._restored_epochs.pop(place, None)) is not None and position is None:
            cursor.follow(epoch)
        items = cursor.open(position, Reader(session.group, warn, session.is_exact))
        if place and "epoch" in cursor.position():
            self._epochs[place] = cursor.position()["epoch"]
        if len(self._to_resume) == len(self._loops):  # the code between the loops has run twice, and must count once
            self._to_resume = []
            session.put_back()
            self._end_turns_together()
        return items

    def _end_turns_together(self) -> None:
        for outer in self._loops[:-1]:
            outer.ends_together = self._loops[-1].cursor.is_even

    def _is_in_saved_turn(self) -> bool:
        """Whether the innermost loop that is open is also one of the saved loops, in the same turns of the others."""
        pairs = list(zip(self._loops, self._to_resume))
        is_same = len(pairs) == len(self._loops) and all(loop.number == saved["number"] for loop, saved in pairs)
        return is_same and all(is_same_item(loop.before, saved["position"]) for loop, saved in pairs[:-1])

    def _between_items(self, loop: _Loop, must_mark: bool) -> None:
        session = self.session
        if session.is_in_step:
            self._end_turns_together()
            session.mark()
            session.end_step()
        elif must_mark and not session.has_failed:
            session.mark(together=loop.ends_together)
        elif not session.has_failed:
            return
        if session.must_rejoin:
            session.rejoin()
            self._take_saved_loops()
            self._is_moving = bool(self._to_resume)

    def _foresee_last_step(self, item: int) -> None:
        """It is known for a loop over a range in which each turn takes one step."""
        session, items = self.session, self._range
        if session.is_in_step and item in items and items.index(item) < session.step:
            session.foresee(session.step + len(items) - items.index(item) - 1 if self._stepped_in_turn else 0)
        self._stepped_in_turn = session.is_in_step and not self._loops[0].inner_loops
