"""Sets the last good checkpoint aside, before a script whose weights have gone wrong can overwrite it."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import threading
from pathlib import Path

from elasticjob.checkpoint_folder import KEPT_FOLDER, cause_of
from elasticjob.upstream import saved_files

_OF_ONE_STEP = re.compile(r"(step|checkpoint|ckpt|epoch)[-_=]?\d+$")


def last_before(folder: Path, good_until: float) -> tuple[Path, list[Path]] | None:
    """The newest checkpoint that has not changed since then, and its files."""
    saves = [(at, path) for at, path in saved_files.newest_first(folder) if at < good_until]
    for newest_at, newest in saves:
        above = (folder / each for each in newest.relative_to(folder).parents if _OF_ONE_STEP.search(each.name))
        if (whole := next(above, None)) is None:
            since = newest_at - saved_files.ONE_SAVE_SECONDS
            return newest, [path for at, path in saves if path.parent == newest.parent and at > since]
        if all(path.stat().st_mtime < good_until for path in saved_files.files_in(whole)):
            return whole, list(saved_files.files_in(whole))
    return None


def _link_or_copy(path: Path, target: Path) -> None:
    """The folder of one step may be deleted, but it is not written again."""
    try:
        os.link(path, target)
    except OSError:
        shutil.copy2(path, target)


def keep(folder: Path, good_until: float) -> str:
    """Returns a sentence for the job's owner."""
    found = None
    try:
        if not (found := last_before(folder, good_until)):
            return f"{folder} holds no checkpoint from before that"
        checkpoint, files = found
        copy = _link_or_copy if checkpoint.is_dir() else shutil.copy2
        number = next(each for each in itertools.count(1) if not (folder / KEPT_FOLDER / f"last-good-{each}").exists())
        kept = saved_files.set_aside(folder, files, "last-good", number, copy)
        if any(path.exists() and path.stat().st_mtime >= good_until for path in files):
            shutil.rmtree(kept)
            return f"The script overwrote {checkpoint} before it could be copied"
        return f"The last good checkpoint is kept as {kept / checkpoint.relative_to(folder)}"
    except OSError as error:
        if not found:
            return f"{folder} could not be searched for a good checkpoint: {cause_of(error)}"
        return f"No copy of {found[0]} could be made, because {cause_of(error)}. It was good, unless it has changed"


class LastGood:
    """It copies in the background, so that a script which recovers by itself does not wait."""

    def __init__(self, folder: str) -> None:
        self.sentence: str | None = ""  # None while it copies
        self._folder = folder
        self._good_until = -1.0
        self._copying = threading.Lock()

    def begin(self, good_until: float) -> None:
        if self._folder and good_until > self._good_until and self._copying.acquire(blocking=False):
            self._good_until, self.sentence = good_until, None
            threading.Thread(target=self._copy, daemon=True).start()

    def finish(self, good_until: float) -> None:
        """Also at exit, when Python may start no thread."""
        with self._copying:
            if self._folder and good_until > self._good_until:
                self._good_until, self.sentence = good_until, None
                self.sentence = keep(Path(self._folder), good_until)

    def _copy(self) -> None:
        try:
            self.sentence = keep(Path(self._folder), self._good_until)
        finally:
            self._copying.release()
