"""What the two loops of a `Run` share. Hooks on the optimizers show where the weights are updated."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from elasticjob.training.session import Adapter, Session


def _has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(callable, (*args[1:2], kwargs.get("closure"))))


class OwnLoop(Adapter):
    is_in_tail = False  # of an outermost loop's turn, whose inner loop has run to its end
    counts_updates = False  # each step of the run's own optimizer is a step of the run

    def __init__(self, session: Session, model: torch.nn.Module) -> None:
        self.session, self._model = session, model
        self._is_in_loop = False
        self._stepping: list[object] = []  # an optimizer may call the step of its base class

    def resume(self) -> None:
        session = self.session
        self._main, *_ = session.objects.optimizers.values()
        session.keep(self._model, self._main, session.objects.extra, finds_more=True)
        for optimizer in session.objects.optimizers.values():
            optimizer.register_step_pre_hook(self._before_update)
            optimizer.register_step_post_hook(self._after_update)
        session.resume(self)

    def check_update(self) -> None:
        """It does not return if the update would be wrong at this size."""

    def _before_update(self, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_in_loop:
            self._stepping.append(optimizer)
            if len(self._stepping) == 1:
                self.check_update()
                self.session.before_update(optimizer, _has_closure(args, kwargs))

    def _after_update(self, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._stepping and self._stepping.pop() and not self._stepping:
            self.session.after_update(self.counts_updates and optimizer is self._main, _has_closure(args, kwargs))

    @contextlib.contextmanager
    def outermost_loop(self) -> Iterator[None]:
        session, first_step = self.session, self.session.step
        self._is_in_loop, self._stepping = True, []
        session.enter_loop()
        try:
            yield
            if first_step == session.step > 0:
                session.explain_unset_variables()
            session.finish()
        except GeneratorExit:
            session.on_loop_closed(self.is_in_tail)
            raise
        finally:
            self._is_in_loop = False
            session.leave_loop()
