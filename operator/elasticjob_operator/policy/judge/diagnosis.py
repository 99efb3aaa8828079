"""Finds a failure's reason in the table of reasons."""

import re
import signal

from elasticjob.protocol.messages import Failure
from elasticjob.protocol.peer_errors import is_peer_error
from elasticjob.protocol.reasons import Reason

_LOADER_KILLED = r"killed by signal: Killed|DataLoader worker \(pid.*exited unexpectedly"


def diagnose(failure: Failure, peers_unreachable: bool = False) -> Reason:
    was_killed = failure.exit_code == -signal.SIGKILL or re.search(_LOADER_KILLED, failure.message)
    if failure.out_of_memory and was_killed:
        return Reason.OUT_OF_MEMORY
    # A broken process group is only a symptom, so any other explanation comes first.
    if (own := Reason.named(failure.reason)) and own is not Reason.SWAP_FAILED:
        return own
    for reason in Reason:
        if reason.entry.pattern and re.search(reason.entry.pattern, failure.message, re.MULTILINE):
            return reason
    if peers_unreachable and (own or is_peer_error(failure.message)):
        return Reason.PEER_UNREACHABLE
    if own:
        return Reason.SWAP_FAILED
    return Reason.KILLED if failure.exit_code < 0 else Reason.SCRIPT_ERROR
