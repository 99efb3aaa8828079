"""The reference: the same script under plain torchrun, with no code of ours. And a run that is compared with it."""

import collections
import os
import subprocess
import sys

import pytest
import torch

from tests.support.job import Script
from tests.support.loopback import free_port
from tests.support.waiting import wait_for


def under_plain_torchrun(parent, pods, *command, before=lambda run: None, **variables):
    """One torchrun for each pod. `command` follows torchrun's own options, and /job stands for the run's folder."""
    run, port = Script(parent, "plain"), free_port()
    before(run)
    words = [word.replace("/job", str(run.folder)) for word in command]
    env = {**os.environ, **{name: value.replace("/job", str(run.folder)) for name, value in variables.items()}}
    options = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={pods}", f"--master-port={port}"]
    with (run.folder / "output").open("w") as output:
        processes = [
            subprocess.Popen(
                [*options, "--master-addr=127.0.0.1", f"--node-rank={pod}", *words],
                env={**env, "POD": f"plain-{pod}", "GLOO_SOCKET_IFNAME": "lo"},
                cwd=run.folder,
                stdout=output,
                stderr=output,
            )
            for pod in range(pods)
        ]
        try:
            wait_for(lambda: any(codes := [each.poll() for each in processes]) or None not in codes, "torchrun", 300)
        finally:
            for each in processes:
                each.terminate()
    assert not any(each.wait() for each in processes), (run.folder / "output").read_text()[-4000:]
    return run


def _samples(run):
    """Of each step, in the last group that took it."""
    groups = {line["step"]: line["group"] for line in run.lines("step")}
    found = collections.defaultdict(collections.Counter)
    for line in run.lines("batch"):
        if line["group"] == groups.get(line["step"]):
            found[line["step"]].update(line["used"])
    return dict(found)


def _by_step(run, event, field):
    return {line["step"]: line[field] for line in run.lines(event, rank=0)}


def _is_close(value):
    if isinstance(value, dict):
        return {name: _is_close(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_is_close, value))
    return pytest.approx(value, rel=2e-5, abs=1e-7) if isinstance(value, float) else value


def assert_same_samples(run, reference):
    assert _samples(reference)
    assert _samples(run) == _samples(reference)
    rates = [{line["step"]: line["rate"] for line in each.lines("step")} for each in (run, reference)]
    assert rates[0] == _is_close(rates[1])


def assert_same_training(run, reference, tolerance=1e-6):
    """The samples of each step, the rates, the evaluations, the best model, the last step, the logs and the weights."""
    assert_same_samples(run, reference)
    assert _by_step(run, "evaluated", "metrics") == _is_close(_by_step(reference, "evaluated", "metrics"))
    ends = [each.lines("end")[-1] for each in (run, reference)]
    for name in ends[1].keys() - {"event", "pod", "rank", "time"}:
        assert ends[0][name] == _is_close(ends[1][name]), name
    weights = (torch.load(each.folder / "weights.pt") for each in (run, reference))
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)
