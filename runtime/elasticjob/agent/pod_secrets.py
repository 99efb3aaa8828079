"""The agent's token and its masker. It takes them out of the environment, which its processes inherit."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from elasticjob.agent.masking import Masker
from elasticjob.protocol.settings import SECRET_PREFIX, TOKEN_VARIABLE


class PodSecrets(NamedTuple):
    token: str  # empty in a launcher that a training process has started
    masker: Masker


@functools.cache
def pod_secrets() -> PodSecrets:
    masker = Masker(os.environ)
    for name in [name for name in os.environ if name.startswith(SECRET_PREFIX)]:
        del os.environ[name]
    return PodSecrets(os.environ.pop(TOKEN_VARIABLE, ""), masker)
