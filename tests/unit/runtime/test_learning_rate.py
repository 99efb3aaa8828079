"""Which learning rate a process reports. The operator warns when that differs between two runs of a script."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.optim import lr_scheduler

from elasticjob.probe.schedule import ScheduleWatch

SCHEDULES = {
    "none": lambda optimizer: lambda step: None,
    "by hand": lambda optimizer: lambda step: optimizer.param_groups[0].update(lr=optimizer.defaults["lr"] * step / 99),
    "on a plateau": lambda optimizer: stepping(lr_scheduler.ReduceLROnPlateau(optimizer, patience=0), 1.0),
    "cosine": lambda optimizer: stepping(lr_scheduler.CosineAnnealingLR(optimizer, 99)),
    "one cycle": lambda optimizer: stepping(lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], 99)),
}
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


def stepping(scheduler, *loss):
    return lambda step: scheduler.step(*loss)


def run(rate, schedule, saved=None, loads_first=False, is_moved=False):
    """Returns the watch, what it reports, and the optimizer's state after five steps."""

    class Optimizer(torch.optim.SGD):
        """So that torch's own class stays unwatched."""

    watch = ScheduleWatch()
    watch.watch_optimizers(SimpleNamespace(Optimizer=Optimizer))
    optimizer = Optimizer([torch.nn.Parameter(torch.ones(1))], lr=rate, momentum=0.9)
    if saved and loads_first:
        optimizer.load_state_dict(copy.deepcopy(saved))
    set_rate = SCHEDULES[schedule](optimizer)
    if is_moved:  # as accelerate moves an optimizer to its device
        optimizer.load_state_dict(optimizer.state_dict())
    if saved and not loads_first:
        optimizer.load_state_dict(copy.deepcopy(saved))
    for step in range(6, 11) if saved else range(1, 6):
        set_rate(step)
        watch.before_step(optimizer)
        optimizer.step()
    return watch, watch.schedule(1), optimizer.state_dict()


@pytest.mark.parametrize("loads_first", [False, True])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_rate_is_the_same_wherever_in_its_schedule_a_script_resumes(schedule, loads_first):
    _, fresh, saved = run(0.1, schedule)
    _, resumed, _ = run(0.1, schedule, saved, loads_first)
    assert (fresh.learning_rate, resumed.learning_rate) == (0.1, 0.1)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_moving_an_optimizer_is_not_loading_a_checkpoint(schedule):
    watch, reported, _ = run(0.1, schedule, is_moved=True)
    assert (reported.loaded_rate, watch.has_loaded_optimizer) == (0, False)


@pytest.mark.parametrize(("schedule", "loaded"), [("none", 0.1), ("cosine", 0.1), ("by hand", 0)])
def test_a_checkpoints_rate_is_reported_only_if_the_script_goes_on_with_it(schedule, loaded):
    _, resumed, _ = run(0.02, schedule, run(0.1, schedule)[2])
    assert (resumed.learning_rate, resumed.loaded_rate) == (0.02, loaded)
