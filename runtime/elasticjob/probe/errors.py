"""What an uncaught error tells beyond its text: whether it is a mistake in the code, and which write has failed."""

from __future__ import annotations

import errno
import os
import re
import shutil
import traceback
from collections.abc import Iterator
from pathlib import Path

from elasticjob.protocol.frames import Frame, own_lines
from elasticjob.protocol.text import last_lines, printable, shorten

_PATH_KEY = "elasticjob_path"
_NETWORK_PACKAGES = ("urllib3", "http", "httpx", "httpcore", "aiohttp", "botocore", "google", "grpc", "azure", "fsspec")
_OUTSIDE_THE_CODE = re.compile(
    r"cuda|cublas|cudnn|nccl|gloo|\bhip\b|\bgpu|\becc\b|\bxid\b|device (is|not|lost)|hardware"
    r"|memory|bad_alloc|killed|exited unexpectedly"
    r"|time[d ]*out|connect|socket|network|unreachable|unavailable|temporar|try again|rate limit|http|Dist\w+Error"
    r"|\b(OS|IO)Error|Errno|os error|i/o|input/output|disk|no space|quota|stale|PytorchStream|unexpected (pos|EOF)",
    re.IGNORECASE,
)
_FAILED_WRITE = re.compile(r"No space left on device|quota exceeded|unexpected pos|PytorchStreamWriter failed writing")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def _text(error: BaseException) -> str:
    """A message may hold a whole batch, which would take minutes to search."""
    return shorten(f"{type(error).__name__}: {error}", 10_000)


def is_mistake(error: BaseException) -> bool:
    """Whether nothing points to the network, the storage, the memory or a device. When in doubt, it says no."""
    return isinstance(error, Exception) and not any(
        isinstance(link, (OSError, MemoryError, EOFError))
        or type(link).__module__.partition(".")[0] in _NETWORK_PACKAGES
        or _OUTSIDE_THE_CODE.search(_text(link))
        for link in _chain(error)
    )


def end_of_traceback(parts: list[str]) -> str:
    """With the script's own line, however far above the error that is."""
    # An error from another process has a traceback as its message, and a cut in that could hide its last frame.
    whole = "".join(part if "Traceback (most" in part else shorten(part, 1200) for part in parts[-40:])
    own = [line for part in parts for line in own_lines(part[:1200])]
    if not own or own[-1] in own_lines(last_lines(whole)):
        return last_lines(whole)
    file, number = own[-1]
    return f'  File "{shorten(printable(file), 160)}", line {number}\n  [...]\n{last_lines(whole, 1780)}'


def frames_of(error: BaseException) -> list[Frame]:
    steps = reversed(list(traceback.walk_tb(error.__traceback__)))
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in steps]


def note_path(error: BaseException, file: object) -> None:
    """torch's own error does not say which file it was writing."""
    path = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
    if isinstance(path, (str, os.PathLike)):
        vars(error)[_PATH_KEY] = os.fspath(path)


def failed_write(error: BaseException) -> str:
    """A sentence with the path and its free space, if the error is that of a full volume and the path is known."""
    links = list(_chain(error))
    is_full = any(getattr(link, "errno", 0) == errno.ENOSPC or _FAILED_WRITE.search(_text(link)) for link in links)
    names = (vars(link).get(_PATH_KEY) or getattr(link, "filename", None) for link in links)
    if not is_full or not isinstance(name := next(filter(None, names), None), str):
        return ""
    path = Path(name).absolute()
    space = shutil.disk_usage(next(folder for folder in path.parents if folder.exists()))
    return f"The write to {path} failed. Its volume has {space.free >> 20} MiB free, of {space.total >> 20} MiB"
