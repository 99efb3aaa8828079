"""How the scripts in this folder report to a test, and take its orders."""

import json
import os
import time
from pathlib import Path

import torch

FOLDER = Path(__file__).parent
POD = os.environ.get("POD", "alone")


def rank():
    """From a copy, so that a test's own bookkeeping does not count as the script reading its rank."""
    return int(os.environ.copy().get("RANK", 0))


def log(event, **fields):
    line = json.dumps({"event": event, "pod": POD, "rank": rank(), "time": time.time(), **fields})
    print(line, flush=True)
    with (FOLDER / f"{POD}.log").open("a") as file:
        file.write(line + "\n")


def obey(moment, names):
    """Runs the code that a test has left for this rank: once, or every time."""
    for order in sorted(FOLDER.glob(f"order.{moment}.{rank()}.*")):
        code = order.read_text()
        if order.suffix == ".once":
            order.unlink()
        exec(compile(code, "order.py", "exec"), names)


def is_stopping_before(step):
    return "STOP_AT_GATE" in os.environ and step >= int((FOLDER / "gate").read_text())


def pass_gate(step):
    """Waits before that step for as long as the test says so."""
    if is_stopping_before(step):
        raise InterruptedError
    gate, has_told = FOLDER / "gate", False
    if gate.exists() and step + 9 > int(gate.read_text()) and "STOP_AT_GATE" not in os.environ:
        time.sleep(0.25)  # ranks with quicker steps look for a drain only at every eighth
    while gate.exists() and step >= int(gate.read_text()):  # a test never removes it
        has_told = has_told or not log("gate", step=step, group=os.environ["MASTER_PORT"])
        time.sleep(0.02)


def make_model(width=256):
    return torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.Tanh(), torch.nn.Linear(width, 10))


def make_data(samples=203):
    """Numbered, and of a size that no batch divides."""
    generator = torch.Generator().manual_seed(0)
    inputs, targets = (torch.randn(samples, width, generator=generator) for width in (64, 10))
    return torch.utils.data.TensorDataset(torch.arange(samples), inputs, targets)


def make_training(width=256, wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(make_model(width))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
