"""What lasts as long as the script's process: the numbers of its trainings, and what happens when it ends."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import os
import sys
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Protocol

from elasticjob.checkpoint_folder import Folder, refused
from elasticjob.hooks import bytecode
from elasticjob.hooks.installed import callers, module_of
from elasticjob.protocol.reasons import Reason, with_reason
from elasticjob.protocol.settings import variable
from elasticjob.training.agent_link import agent_link


class Training(Protocol):
    def hand_over(self, is_exiting: bool = False) -> None: ...
    def close(self) -> None: ...


_trainings: collections.Counter[Path | None] = collections.Counter()
_current: list[Training] = []
_errors: list[Exception] = []


def say(message: str) -> None:
    sys.stderr.write(f"elasticjob: {message}\n")


@functools.cache
def digest() -> int:
    """Of the main script, as it was at the first call."""
    with contextlib.suppress(OSError):
        return zlib.crc32(Path(getattr(sys.modules["__main__"], "__file__", sys.argv[0])).read_bytes()) >> 1
    return 0


def identity() -> str:
    """The same in every round of one job with one script. Empty outside a job."""
    return f"{job} {digest()}" if (job := os.environ.get(variable("run_id"))) else ""


def next_training(folder: Folder | None) -> tuple[int, Folder | None]:
    """Its number among the trainings that name this folder, and its own folder. The first gets that very one."""
    path = folder.path if folder else None
    _trainings[path] += 1
    if folder and _trainings[path] > 1:
        folder = Folder(folder.path / f"training-{_trainings[path]}", folder.keep)
    return _trainings[path], folder


def next_training_at(place: str) -> int:
    """A number for a training that is told from the others by its place in the script, and not by its folder."""
    line = Path(place.partition(": ")[2])
    _trainings[line] += 1
    return zlib.crc32(f"{line} {_trainings[line]}".encode())


def is_in_first_training() -> bool:
    return sum(_trainings.values()) == 1


def place() -> str:
    """Where the main script is, with the variables of the loops that it is in, such as `line 20 (fold=1)`."""
    main, places = getattr(sys.modules["__main__"], "__file__", None), []
    for frame in callers(sys._getframe()):
        if frame.f_code.co_filename == main:
            values = [(name, frame.f_locals.get(name)) for name in bytecode.loop_variables(frame)]
            plain = ", ".join(f"{name}={value!r}" for name, value in values if type(value) in (int, float, str))
            places.append(f"line {frame.f_lineno}" + f" ({plain})" * bool(plain))
    return f"{digest()}: {' from '.join(places)}"


def check_same_training(saved_place: str, own_place: str) -> None:
    """Trainings that share a folder are told apart by their order, which changes if a script skips a finished one."""
    (saved_script, _, saved), (own_script, _, own) = saved_place.partition(": "), own_place.partition(": ")
    if saved_script == own_script and saved != own:
        why = f"that was made at {saved} of the script, and this one at {own}"
        fix = "Make the same trainings at each start, since a finished one takes no step, or give each its own folder"
        raise refused(f"the saved state is from another training: {why}. {fix}")


def begin(training: Training) -> None:
    """From now on, this is the training that is handed over."""
    if _errors:
        raise _errors.pop()
    if _current:
        _current.pop().close()
    _current.append(training)
    _watch_process()


@functools.cache
def _watch_process() -> None:
    link, pid = agent_link(), os.getpid()

    def await_order() -> None:
        link.wait_for(lambda: link.orders.hand_over and link.state.can_hand_over)
        _current[0].hand_over()

    def on_exit() -> None:
        if os.getpid() == pid and _current:
            _current[0].hand_over(is_exiting=True)
        if os.getpid() == pid and _errors:
            sys.excepthook(type(_errors[0]), _errors[0], _errors[0].__traceback__)
            sys.stdout.flush()
            os._exit(1)

    atexit.register(on_exit)
    if link.is_managed:
        threading.Thread(target=await_order, daemon=True).start()


def on_loop_closed(finish: Callable[[], None]) -> None:
    """Calls `finish` if the script has left its loop with `break` or `return`, and not with an error.

    Python ignores an error that is raised while it closes a loop, so that one ends the process later.
    """
    frames = (
        each for each in callers(sys._getframe()) if not module_of(each).startswith(("elasticjob.", "contextlib"))
    )
    try:
        if bytecode.is_leaving_a_loop(frames):
            finish()
    except Exception as error:
        _errors.append(error)


def explain_unset_variables(has_not_stepped: Callable[[], bool]) -> None:
    def explain(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, (NameError, ZeroDivisionError)) and has_not_stepped() and not vars(error):
            cause = "The job resumed at the end of a loop, so the body of that loop did not run, and set no variable"
            error.args = (f"{error}. {cause}. Keep what you need after it in a dict in `extra`",)
            with_reason(error, Reason.LOOP_VARIABLE_UNSET)
        following(kind, error, trace)

    following, sys.excepthook = sys.excepthook, explain
