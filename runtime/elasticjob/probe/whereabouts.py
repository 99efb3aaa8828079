"""Says where a process is while it starts, and whether it downloads or waits for its group."""

from __future__ import annotations

from collections.abc import Iterable
from types import FrameType

from elasticjob.hooks.installed import callers, module_of
from elasticjob.protocol.frames import Frame, own_frames, trace_of
from elasticjob.protocol.summaries import Meeting, Whereabouts

_NETWORK = ("http.", "urllib.request.", "urllib3.", "httpx.", "httpcore.", "aiohttp.", "botocore.", "s3transfer.")
_DOWNLOADS = (*_NETWORK, "huggingface_hub.file_download.", "fsspec.asyn.", "ftplib.")
_WAITS_FOR_THREADS = ("threading.", "concurrent.", "queue.", "multiprocessing.pool.")


def listed(frames: Iterable[FrameType]) -> list[Frame]:
    return [(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) for frame in frames]


def _is_in(packages: tuple[str, ...], frames: Iterable[FrameType]) -> bool:
    """A frame from which the module is being imported does not count."""
    for frame in frames:
        if frame.f_code.co_name == "<module>":
            return False
        if f"{module_of(frame)}.".startswith(packages):
            return True
    return False


def whereabouts(main: FrameType | None, others: Iterable[FrameType], meeting: Meeting | None) -> Whereabouts:
    """Other threads count only while the main one waits for threads, because a logger's thread uses the network too."""
    frames = list(callers(main))
    downloads = _is_in(_DOWNLOADS, frames) or (
        _is_in(_WAITS_FOR_THREADS, frames[:1]) and any(_is_in(_DOWNLOADS, callers(other)) for other in others)
    )
    meets = any(frame.f_code.co_name == "init_process_group" and "torch." in module_of(frame) for frame in frames)
    own, deepest = own_frames(listed(frames))[:1], trace_of(listed(frames))[:1]
    line = ", inside ".join(dict.fromkeys(each.rpartition("/")[2] if each in own else each for each in own + deepest))
    return Whereabouts(line, downloads, meeting if meets else None)
