"""The patch of Weights & Biases that makes one job one run."""

from __future__ import annotations

import collections
import hashlib
import os
import sys
from collections.abc import Callable
from typing import Any

from elasticjob.protocol.settings import variable
from elasticjob.upstream.patches import around_each_call

_FRAMEWORKS = ("transformers.trainer", "lightning.pytorch", "pytorch_lightning")
_CHOSEN = ("id", "resume", "resume_from", "fork_from")
_CHOSEN_BY_VARIABLE = ("WANDB_RUN_ID", "WANDB_RESUME", "WANDB_SWEEP_ID")


def keep_one_run(module: Any) -> None:
    """Only for a script with a Trainer, since that is known to go on from its last step. An id of its own stays."""
    runs: collections.Counter[str] = collections.Counter()

    def init(original: Callable[..., Any], *args: Any, **named: Any) -> Any:
        is_chosen = any(map(named.get, _CHOSEN)) or any(map(os.environ.get, _CHOSEN_BY_VARIABLE))
        if not is_chosen and getattr(module, "run", None) is None and any(map(sys.modules.get, _FRAMEWORKS)):
            runs[name := f"{os.environ[variable('run_id')]} {os.environ.get('RANK')}"] += 1
            named.update(id=hashlib.sha256(f"{name} {runs[name]}".encode()).hexdigest()[:12], resume="allow")
        return original(*args, **named)

    around_each_call(module, "init", init)
