"""A peer error is the error that a healthy rank gets because another rank has gone."""

import re

from elasticjob.protocol.messages import Failure
from elasticjob.protocol.reasons import Reason

_TORCH_PEER_ERROR = re.compile(
    r"Connection closed by peer|\[[^\]\n]*gloo[^\]\n]*\].*(Connection re(set|fused)|Broken pipe|[Tt]imed out)"
    r"|Gloo connectFullMesh failed|DistNetworkError(?!.*(EADDRINUSE|[Aa]ddress already in use))|DistStoreError"
    r"|RuntimeError: (Connection reset by peer|Broken pipe|Socket Timeout)"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted|collective operation timeout"
)
_TIMEOUT = re.compile(r"gloo.*[Tt]imed out|collective operation timeout|DistStoreError")


def is_timeout(error_text: str) -> bool:
    return _TIMEOUT.search(error_text) is not None


def is_peer_error(error_text: str) -> bool:
    return _TORCH_PEER_ERROR.search(error_text) is not None


def is_peer_failure(failure: Failure) -> bool:
    return failure.reason == Reason.SWAP_FAILED or is_peer_error(failure.message)
