"""`spec.resume`: the arguments that make a script resume from its newest whole checkpoint."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path

from elasticjob.agent.output import log
from elasticjob.checkpoint_folder import KEPT_FOLDER
from elasticjob.protocol.settings import PATH_FIELD, WorkerSettings
from elasticjob.upstream import transformers
from elasticjob.upstream.files import is_whole_file


def _why_not_whole(path: Path) -> str:
    if path.is_dir() and transformers.CHECKPOINT.fullmatch(path.name) and transformers.is_from_trainer(path):
        return "it was not finished" if transformers.is_unfinished(path) else transformers.why_not_whole(path)
    files = [each for each in path.rglob("*") if each.is_file()] if path.is_dir() else [path]
    if not any(each.stat().st_size for each in files):
        return "it is empty"
    return next((f"{each.name} is cut short" for each in files if not is_whole_file(each)), "")


def newest_whole(folder: Path, pattern: str) -> Path | None:
    matches = []
    for path in folder.glob(pattern):
        with contextlib.suppress(FileNotFoundError):  # a link to a file that is gone
            matches += [] if KEPT_FOLDER in path.relative_to(folder).parts else [(path.stat().st_mtime_ns, path)]
    for _, path in sorted(matches, reverse=True):
        if not (why := _why_not_whole(path)):
            return path
        log(f"the script does not resume from {path}, because {why}")
    return None


def resume_args(settings: WorkerSettings) -> list[str]:
    """No process writes between two rounds, so every pod finds the same checkpoint."""
    if not (settings.resume_from and (path := newest_whole(Path(settings.checkpoint_dir), settings.resume_from))):
        return []
    log(f"the script resumes from {path}")
    return [word.replace(PATH_FIELD, str(path)) for word in json.loads(settings.resume_args)]
