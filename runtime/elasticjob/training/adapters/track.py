"""The loops of `run.track`. The script keeps its own step, which ends with the item in which its optimizer steps."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from elasticjob.hooks import counting
from elasticjob.hooks.installed import callers
from elasticjob.protocol.reasons import Reason, with_reason
from elasticjob.protocol.summaries import Hold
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
    first_count: int | None = None  # of the `enumerate` around it
    wrapper: CodeType | None = None  # what takes its items, if that may be an iterator itself
    count: int | None = None  # what that must give the next item, after a move to another position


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
        self._uncounted: set[str] = set()  # the places of the loops that have no `enumerate` around them
        self._schedule: Tree | None = None
        self._is_checked = self._is_held = False  # in this round
        self._items_in_step = 0

    def check(self) -> None:
        if not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") != "1":
            message = "run.track needs a process group: call init_process_group, and wrap the model in DDP or FSDP2"
            raise with_reason(RuntimeError(f"each process would train alone. {message}"), Reason.LONE_WORLD)

    def mark(self) -> Tree:
        positions = [*(loop.before for loop in self._loops[:-1]), self._loops[-1].cursor.position()]
        loops = [
            {"number": loop.number, "position": at, "first_count": loop.first_count}
            for loop, at in zip(self._loops, positions)
        ]
        if self._schedule and self.session.rate_follows_steps and 0 < self._range_end() < sys.maxsize:
            self._schedule["values"]["rate_follows_steps"] = True
        return {"loops": loops, "epochs": self._epochs, "schedule": self._schedule}

    def _take_saved_loops(self) -> None:
        self._to_resume, epochs = self.session.own.get("loops", []), self.session.own.get("epochs", {})
        self._epochs, self._restored_epochs = dict(epochs), dict(epochs)
        self._schedule, self._is_checked, self._items_in_step = self.session.own.get("schedule"), False, 0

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
            self._schedule, self._is_checked = self._schedule if saved else None, False
            self._keep_schedule()  # a range that has shrunk may run no turn
        self._loops.append(loop := _Loop(number, cursor, {}, first_count=(saved or {}).get("first_count")))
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
        items, is_empty = self._open(loop, position), position is not None
        # A later loop of a turn, such as a validation, belongs to the turn's tail until it takes a step.
        must_mark = position is None and (depth == 1 or loop.number == 1)
        while True:
            if not self._to_resume:
                self._between_items(loop, must_mark)
            if self._is_moving:
                if not self._is_in_saved_turn():
                    return
                self._is_moving = False
                items = self._open(loop, self._to_resume[depth - 1]["position"])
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
            self.is_in_tail, self._items_in_step = False, self._items_in_step + 1
            if loop.count is not None:
                self._count_on(loop)
            self._collectives = pytorch.collectives_started() if session.is_in_place else -1
            with pytorch.scaled_backward(cursor.weight):
                yield item
            del self._loops[depth:]  # an inner loop that the script has left may still be alive
            self._to_resume, is_empty = self._to_resume if self._is_moving else [], False
            must_mark = loop.inner_loops > 0 or session.has_updated
            if depth == 1 and type(item) is int:
                self._foresee_last_step(item)

    def _count_on(self, loop: _Loop) -> None:
        """Makes an `enumerate` around the loop count the items before a resume too."""
        taken, loop.count, place = loop.count or 0, None, f"{self._loops[0].number} {self._place()}"
        loop.wrapper = counting.wrapper_around(sys._getframe())
        if place in self._uncounted or (counter := counting.enumerate_around(sys._getframe())) is None:
            self._uncounted.add(place)
            return
        loop.first_count = counting.count_of(counter) if loop.first_count is None else loop.first_count
        if not counting.set_count(counter, loop.first_count + taken):
            fix = "Count with run.step instead"
            warn(
                Reason.DATA_NOT_RESUMABLE,
                f"On this Python, enumerate counts from its start again after a resume. {fix}",
            )

    def _place(self) -> str:
        return " ".join(str(loop.number) for loop in self._loops[1:])

    def _open(self, loop: _Loop, position: Tree | None) -> Iterator[Any]:
        session, cursor, place = self.session, loop.cursor, self._place()
        if (epoch := self._restored_epochs.pop(place, None)) is not None and position is None:
            cursor.follow(epoch)
        items = cursor.open(position, Reader(session.group, warn, session.is_exact))
        loop.count, self._items_in_step = cursor.taken(), 0
        if cursor.why_fixed and position and position["done"]:
            self._hold_size(cursor, session.marked_world_size)
        if place and "epoch" in cursor.position():
            self._epochs[place] = cursor.position()["epoch"]
        if len(self._to_resume) == len(self._loops):  # the code between the loops has run twice, and must count once
            self._to_resume = []
            session.put_back()
            self._end_turns_together()
        return items

    def _range_end(self) -> int:
        return self._range.stop if self._range.step > 0 else 0

    def _keep_schedule(self, **known: int) -> Tree:
        end = self._range_end()
        return self.session.keep_schedule(self._schedule, range_end=end if end < 2**31 else 0, **known)

    def _hold_size(self, cursor: Cursor, world_size: int) -> None:
        """Until the end of the present turn of the outermost loop."""
        if not self._is_held:
            self._is_held, when = True, "does not resize" if len(self._loops) == 1 else "resizes only between epochs"
            if self.session.group.rank == 0 and self.session.job:
                warn(Reason.DATA_NOT_RESUMABLE, f"The job {when}, so that no sample is skipped. {cursor.why_fixed}")
        if self.session.job:
            self.session.hold_size(Hold.at(world_size, cursor.why_fixed, is_final=False))

    def check_update(self) -> None:
        loop, cursor = self._loops[-1], self._loops[-1].cursor
        wrapper, loop.wrapper = loop.wrapper, None
        if wrapper and not any(frame.f_code is wrapper for frame in callers(sys._getframe())):
            what = (
                f"{getattr(wrapper, 'co_qualname', wrapper.co_name)} takes the items of run.track, and may read ahead"
            )
            cursor.why_fixed = f"{what} or count them. Put run.track around that wrapper, and not inside it"
        if not self._is_checked:
            self._is_checked = True
            self._schedule = self._keep_schedule(**cursor.schedule(self._items_in_step))
        if cursor.why_fixed and not self._is_held:
            self._hold_size(cursor, self.session.group.world_size)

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
            if self._is_held and loop is self._loops[0] and not loop.cursor.why_fixed and session.job:
                session.offer_resize()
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
