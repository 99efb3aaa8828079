"""A feature whose names a library lacks changes nothing in that library, and says so."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from elasticjob.probe.schedule import ScheduleWatch
from elasticjob.upstream import accelerate, deepspeed, pytorch, torchrun


def method(*args):
    pass


def kind(*methods):
    return type("Kind", (), dict.fromkeys(methods, method))


@pytest.mark.parametrize(
    ("install", "module", "lacks"),
    [
        (accelerate.install_hook, {"simple_launcher": method}, "prepare_simple_launcher_cmd_env"),
        (deepspeed.convert_on_load, {"DeepSpeedEngine": kind("load_checkpoint")}, "DeepSpeedEngine._config"),
        (lambda module: torchrun.around_each_launch(module, contextlib.nullcontext), {}, "launch_agent"),
        (lambda module: pytorch.before_each_store(module, "it", method), {}, "_create_c10d_store"),
        (lambda module: pytorch.after_each_ddp(module, method), {"DistributedDataParallel": kind()}, "_comm_hooks"),
        (ScheduleWatch().watch_loaders, {"_BaseDataLoaderIter": kind("__next__")}, "_index_sampler"),
        (ScheduleWatch().watch_huggingface, {"CallbackHandler": kind("on_train_begin")}, "CallbackHandler.on_log"),
        (ScheduleWatch().watch_lightning, {"Strategy": kind("on_train_start")}, "Strategy.backward"),
        (pytorch.check_counters, {}, "_world.pg_map"),
    ],
)
def test_a_patch_is_made_whole_or_not_at_all(install, module, lacks, capsys):
    def contents():
        return {name: dict(vars(value)) if isinstance(value, type) else value for name, value in vars(module).items()}

    module = SimpleNamespace(**module)
    before = contents()
    install(module)
    assert contents() == before
    said = capsys.readouterr().err
    assert " is off, because " in said and lacks in said and "ElasticJob is tested with" in said


def test_the_first_step_is_seen_without_the_profilers_marker():
    hooks, seen = [], []
    module = SimpleNamespace(Optimizer=kind(), register_optimizer_step_post_hook=hooks.append)
    pytorch.after_first_optimizer_step(module, lambda: seen.append("step"))
    for hook in hooks * 2:
        hook(None, (), {})
    assert seen == ["step"]


def test_torch_is_not_preloaded_if_a_start_of_cuda_cannot_be_seen(monkeypatch, capsys):
    monkeypatch.delattr(torch.cuda, "_is_in_bad_fork")
    assert pytorch.parent_started_cuda()
    assert "preloading torch is off" in capsys.readouterr().err
