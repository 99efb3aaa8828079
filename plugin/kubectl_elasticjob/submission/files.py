"""Collects the script and the files that go with it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from kubectl_elasticjob.errors import PluginError

MAX_BYTES = 2**20  # a ConfigMap's
MAX_FILES = 500  # each is listed in every pod


def collect(script: Path, extras: Sequence[Path]) -> dict[str, bytes]:
    """By their paths in the pod. What lies under the script's folder keeps its place, and the rest goes beside it."""
    home = _absolute(script).parent
    files: dict[str, bytes] = {}
    room = MAX_BYTES
    for given in map(_absolute, [script, *extras]):
        base = home if given.is_relative_to(home) else given.parent
        for path in _files_under(given):
            place, data = path.relative_to(base).as_posix(), _read(path)
            if files.get(place, data) != data:
                raise PluginError(f"two different files would both be {place} in the pod")
            room -= 0 if place in files else len(data)
            files[place] = data
            if room < 0 or len(files) > MAX_FILES:
                limit = "1 MiB, which is all that a ConfigMap holds" if room < 0 else f"{MAX_FILES} files"
                raise PluginError(f"{place} takes the files past {limit}; put large things in the image or on a claim")
    return files


def _absolute(path: Path) -> Path:
    """A link keeps its own name."""
    return Path(os.path.normpath(path.absolute()))


def _files_under(path: Path) -> Iterator[Path]:
    """Hidden files, such as .env and .git, go along only if they are named."""
    if not path.is_dir():
        yield path
        return
    for folder, folders, files in os.walk(path):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))


def _read(path: Path) -> bytes:
    if not path.is_file():
        raise PluginError(f"{path} is not a regular file")
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PluginError(f"cannot read {path}: {error.strerror}") from None
