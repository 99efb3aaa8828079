"""The patch of LLaMA-Factory's launcher."""

from __future__ import annotations

import os
from typing import Any

from elasticjob.upstream import torchrun
from elasticjob.upstream.support import Library

LIBRARY = Library("llamafactory", "0.9.5", "0.9.5")


def launch_in_job(launcher_module: Any) -> None:
    """With at most one GPU, it starts torchrun only if FORCE_TORCHRUN is set. Each pod would train alone."""
    if LIBRARY.allows("joining the job from `llamafactory-cli`", ["subprocess.run", "launch"], launcher_module):
        os.environ.setdefault("FORCE_TORCHRUN", "1")
        os.environ.setdefault("NPROC_PER_NODE", os.environ["PET_NPROC_PER_NODE"])
        torchrun.run_in_place_of_this_process(launcher_module)
