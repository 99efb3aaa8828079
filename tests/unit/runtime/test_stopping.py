"""Stopping processes through torch's own code."""

import signal
import sys
import types

from torch.distributed.elastic.multiprocessing import api

from elasticjob.upstream import torchrun


def test_a_process_that_is_reaped_just_before_its_signal_counts_as_stopped(monkeypatch):
    monkeypatch.setattr(api.SubprocessHandler, "close", api.SubprocessHandler.close)
    torchrun.allow_reaping_in_threads()
    gone, alive = (
        api.SubprocessHandler(sys.executable, ("-c", source), {}, None, None, 0, None)
        for source in ("", "import signal; signal.pause()")
    )
    gone.proc.wait()
    gone.proc.poll = lambda: None  # as until the thread that has reaped it notes the exit code
    context = types.SimpleNamespace(subprocess_handlers={0: gone, 1: alive})
    try:
        api.SubprocessContext._close(context, signal.SIGTERM)
        assert alive.proc.returncode == -signal.SIGTERM
    finally:
        alive.proc.kill()
