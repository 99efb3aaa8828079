"""The loops of `run.track`. The script keeps its own step, and hooks on its optimizer show where a step ends."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from elasticjob.probe.schedule import schedule
from elasticjob.protocol import channel
from elasticjob.protocol.reasons import Reason, with_reason
from elasticjob.training import gpu, random_state
from elasticjob.training.checkpoint.state import Tree
from elasticjob.training.data.cursor import Cursor, Reader
from elasticjob.training.data.cursors import cursor_for
from elasticjob.training.groups.ddp import MovableDdp
from elasticjob.training.groups.membership import Membership, wants_in_place, why_ddp_must_restart
from elasticjob.training.groups.process_group import GroupBroke, default_group
from elasticjob.training.groups.votes import Votes
from elasticjob.training.session import Session
from elasticjob.upstream import pytorch

Item = TypeVar("Item")

_SAVE_SECONDS = 120.0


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


class Tracker:
    def __init__(self, session: Session, save_every: int | None, saves_by_time: bool) -> None:
        self._session, self._save_every, self._saves_by_time = session, save_every, saves_by_time
        self._loops: list[_Loop] = []  # outermost first
        self._outer_loops = 0
        self._to_resume: list[Tree] = []  # the saved loops, until the innermost has been entered again
        self._ddp: MovableDdp | None = None
        self._votes = Votes()
        self._is_in_step = self._skips_update = False
        self._collectives = 0
        self._range, self._stepped_in_turn = range(0), False
        self._why_restart = ""
        session.restorer.has_own_checkpoints = True
        session.state.optimizer.register_step_pre_hook(lambda *_: self._before_update())
        session.state.optimizer.register_step_post_hook(lambda *_: self._after_update())

    def iterate(self, items: Iterable[Item]) -> Iterator[Item]:
        session, depth = self._session, len(self._loops)
        cursor = cursor_for(items)
        if not session.has_joined:
            self._begin(cursor)
        number = self._next_number()
        saved = self._to_resume[depth] if depth < len(self._to_resume) else None
        if saved and number < saved["number"]:
            return
        if not saved or number > saved["number"]:
            saved, self._to_resume = None, []
        self._check(cursor, is_inner=depth > 0)
        if not depth:
            self._range = items if isinstance(items, range) else range(0)
        loop = _Loop(number, cursor, {})
        self._loops.append(loop)
        session.has_left_loop = False
        session.link.report(training=True, in_place=self._ddp is not None and not self._why_restart)
        try:
            yield from self._items(loop, saved and saved["position"])
            if not depth:
                session.finish()
        finally:
            del self._loops[depth:]
            if not depth:
                session.has_left_loop = True
                session.link.report(training=False, in_place=False)

    def _next_number(self) -> int:
        if self._loops:
            self._loops[-1].inner_loops += 1
            return self._loops[-1].inner_loops
        self._outer_loops += 1
        return self._outer_loops

    def _items(self, loop: _Loop, position: Tree | None) -> Iterator[Any]:
        session, cursor, depth = self._session, loop.cursor, len(self._loops)
        items = self._open(cursor, position)
        if len(self._to_resume) == depth:  # the script's code between the loops has run twice, and must count once
            self._to_resume = []
            session.snapshots.put_back()
            session.restorer.restore_generators()
        has_moved = position is None
        while True:
            if not self._to_resume and not self._between_items(has_moved):
                loops = self._rejoin()
                items = self._open(cursor, loops[depth - 1]["position"])
                session.restorer.restore_generators()
                self._to_resume = loops if len(loops) > depth else []  # after a `break` in the step that failed
            loop.before, loop.inner_loops = cursor.position(), 0
            try:
                item = next(items)
            except StopIteration:
                if not self._has_failed():
                    return
                self._skips_update, self._to_resume = True, []
                continue
            self._collectives = pytorch.collectives_started() if self._ddp else -1
            with pytorch.scaled_backward(cursor.weight):
                yield item
            del self._loops[depth:]  # an inner loop that the script has left may still be alive
            self._to_resume, has_moved = [], loop.inner_loops > 0
            if depth == 1 and type(item) is int:
                self._foresee_last_step(item)

    def _foresee_last_step(self, item: int) -> None:
        """It is known for a loop over a range in which each turn takes one step."""
        step, items = self._session.state.step, self._range
        if self._is_in_step and item in items and items.index(item) < step:
            schedule.last_step = step + len(items) - items.index(item) - 1 if self._stepped_in_turn else 0
        self._stepped_in_turn = self._is_in_step and not self._loops[0].inner_loops

    def _open(self, cursor: Cursor, position: Tree | None) -> Iterator[Any]:
        session = self._session
        return cursor.open(position, Reader(session.group, session.link, session.restorer.is_exact))

    # Entering the first round

    def _begin(self, cursor: Cursor) -> None:
        session, link = self._session, self._session.link
        if "WORLD_SIZE" in os.environ and not dist.is_initialized() and os.environ["WORLD_SIZE"] != "1":
            message = "run.track needs a process group: call init_process_group, and wrap the model in DDP or FSDP2"
            raise with_reason(RuntimeError(f"each process would train alone. {message}"), Reason.LONE_WORLD)
        session.restorer.is_outdated = lambda tree: any(cursor.starts_after(at["position"]) for at in _loops(tree)[:1])
        if channel.JOINS_IN_PLACE_VARIABLE in os.environ:
            session.begin(Membership(link, session.device))
        elif not wants_in_place(link) or not dist.is_initialized():
            session.begin(None)
        elif why := self._agree_to_restart():
            session.begin(None, why_restart=why)
        else:
            membership = Membership(link, session.device)
            session.begin(membership, membership.adopt_default_group())
        if session.membership and session.wrapping.ddp:
            self._ddp = MovableDdp(session.wrapping.ddp)
            self._ddp.follow_default_group()
        self._to_resume = (session.restorer.own or {}).get("loops", [])

    def _agree_to_restart(self) -> str:
        session = self._session
        why = why_ddp_must_restart(session.link, session.wrapping.ddp, session.device)
        why = why or session.snapshots.why_not_reversible()
        if dist.get_backend() != "gloo":
            return why
        all_can = not default_group(session.device).is_true_on_any(why)
        return why or ("" if all_can else "the script cannot resize in place on another rank")

    def _check(self, cursor: Cursor, is_inner: bool) -> None:
        """A new process runs the start of an outer loop's turn alone, while the others wait in the inner loop."""
        why = cursor.why_not_in_place
        if is_inner and 0 <= self._collectives != pytorch.collectives_started():
            why = "the script runs a collective between its loops"
        self._collectives = -1
        self._why_restart = self._why_restart or why
        if self._ddp and self._why_restart:
            self._session.link.report(in_place=False, why_restart=self._why_restart)

    # Where a step ends

    def _own(self) -> Tree:
        positions = [*(loop.before for loop in self._loops[:-1]), self._loops[-1].cursor.position()]
        loops = [{"number": loop.number, "position": at} for loop, at in zip(self._loops, positions)]
        return {"random": random_state.capture(), "loops": loops}

    def _has_failed(self) -> bool:
        return self._session.is_broken or (self._ddp is not None and self._ddp.error is not None)

    def _before_update(self) -> None:
        session = self._session
        if not self._loops:
            return
        session.group.confirm()
        if not self._has_failed():
            self._begin_vote()
        if self._has_failed():
            self._skips_update = True
            session.state.clear_gradients()  # so the optimizer changes nothing
            return
        session.writer.begin_update()

    def _begin_vote(self) -> None:
        """The vote travels while the optimizer works. Shards have to move together, so there every rank waits first."""
        session = self._session
        is_due = self._saves_by_time and time.monotonic() > session.saved_at + _SAVE_SECONDS
        try:
            self._votes.begin(session.group, session.link.orders.drain, session.is_copy_due(), is_due)
        except GroupBroke as error:
            session.on_group_broke(error)
        if session.wrapping.is_sharded:
            gpu.wait(session.device)
            self._votes.wait()

    def _after_update(self) -> None:
        session, state = self._session, self._session.state
        if self._loops and not self._skips_update:
            state.step, state.marks, state.ranks = state.step + 1, 0, [self._own()]
            self._is_in_step = True
            session.writer.end_update()
            session.report_step()

    def _between_items(self, has_moved: bool) -> bool:
        """Returns False if the loop must go on in another group, from the last finished step."""
        session = self._session
        if self._skips_update:
            return False
        if not self._is_in_step:
            if has_moved:
                session.mark(self._own(), ends_step=False)
            return True
        session.mark(self._own(), ends_step=True)
        self._is_in_step = False
        try:
            drain, copy, save = self._votes.result(may_skip=session.wrapping.ddp is not None)
            if copy:
                session.copy_shards()
            if drain:
                session.pause()
            elif save or (self._save_every and session.state.step % self._save_every == 0):
                session.save_at_interval()
        except GroupBroke as error:
            session.on_group_broke(error)
        return not (session.must_pause or session.is_broken)

    def _rejoin(self) -> list[Tree]:
        """Moves to the next round's group, and returns the loops as they were at the last finished step."""
        session, ddp = self._session, self._ddp
        assert ddp is not None
        with session.writer.ending_step():
            session.snapshots.put_back()
        session.state.clear_gradients()
        if ddp.error and not session.is_broken:
            session.on_group_broke(ddp.error)
        if not session.link.state.in_place:
            session.wait_until_stopped()
        self._skips_update, self._votes = False, Votes()
        session.join()
        ddp.follow_default_group()
        return _loops({"ranks": [session.restorer.own]})


def _loops(tree: Tree) -> list[Tree]:
    loops: list[Tree] = (tree.get("ranks") or [{}])[0].get("loops", [])
    return loops
