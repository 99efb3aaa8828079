"""What lasts as long as the script's process: the numbers of its trainings, and what happens when it ends."""

from __future__ import annotations

import atexit
import collections
import contextlib
import dis
import functools
import os
import sys
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Protocol

from elasticjob.checkpoint_folder import Folder
from elasticjob.hooks.installed import callers, module_of
from elasticjob.protocol.reasons import Reason, with_reason
from elasticjob.protocol.settings import variable
from elasticjob.training.agent_link import agent_link


class Training(Protocol):
    def hand_over(self, is_exiting: bool = False) -> None: ...
    def close(self) -> None: ...


_trainings: collections.Counter[Path | None] = collections.Counter()  # in each folder, and under None in all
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
    """Its number in the script, and its folder. The first training that names a folder gets that very one."""
    _trainings.update({None, folder.path if folder else None})
    if folder and (number := _trainings[folder.path]) > 1:
        folder = Folder(folder.path / f"training-{number}", folder.keep)
    return _trainings[None], folder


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

    Python closes a loop's generator in both cases, but only the first drops it with an instruction of its own. It also
    ignores an error that is raised now, so that ends the process later.
    """
    for frame in callers(sys._getframe()):
        instruction = dis.opname[frame.f_code.co_code[max(frame.f_lasti, 0)]]
        if not module_of(frame).startswith(("elasticjob.", "contextlib")) and not instruction.startswith(
            ("YIELD", "RESUME")
        ):
            try:
                if instruction in ("POP_TOP", "POP_ITER"):
                    finish()
            except Exception as error:
                _errors.append(error)
            return


def explain_unset_variables(has_not_stepped: Callable[[], bool]) -> None:
    def explain(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, (NameError, ZeroDivisionError)) and has_not_stepped() and not vars(error):
            cause = "The job resumed at the end of a loop, so that loop ran no turn and set no variable"
            error.args = (f"{error}. {cause}. Keep what you need after it in a dict in `extra`",)
            with_reason(error, Reason.LOOP_VARIABLE_UNSET)
        following(kind, error, trace)

    following, sys.excepthook = sys.excepthook, explain
