"""The private names and patches of accelerate.

`accelerate launch` uses torch's launcher only for several GPUs. Otherwise each pod would train alone.
"""

from __future__ import annotations

import os
from typing import Any

import torch

from elasticjob.upstream import torchrun
from elasticjob.upstream.support import Library

LIBRARY = Library("accelerate", "1.16", "1.16")
_NAMES = ["prepare_simple_launcher_cmd_env", "simple_launcher"]


def install_hook(launch_module: Any) -> None:
    def launch_in_job(arguments: object) -> None:
        command, environment = launch_module.prepare_simple_launcher_cmd_env(arguments)
        os.environ.update(environment)
        if not getattr(torch, "accelerator", torch.cuda).is_available():
            os.environ["ACCELERATE_USE_CPU"] = "true"  # without it, Accelerator() forms no group on CPUs
        torchrun.launch_program(command)

    # Under another launcher, the script uses `accelerate launch` only to pass settings, so we leave it alone.
    is_launcher = "TORCHELASTIC_RUN_ID" not in os.environ
    if is_launcher and LIBRARY.allows("joining the job from a plain `accelerate launch`", _NAMES, launch_module):
        launch_module.simple_launcher = launch_in_job
