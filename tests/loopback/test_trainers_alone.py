"""Trainer and Lightning with `attach`, in one process. The last test runs the others on older releases of both."""

import contextlib
import itertools
import os
import shutil
import sys
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler

import elasticjob
from elasticjob.training.stores.folder import FolderStore
from tests.scripts.control import make_data, make_training
from tests.support.cluster import ROOT, run
from tests.support.commands import as_a_new_process, older_frameworks
from tests.support.reference import global_batches, weights_after

WIDTH = 2
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    """No save is skipped or still under way when a test resumes."""
    write = FolderStore.write
    monkeypatch.setattr(FolderStore, "write", lambda store, *args: (write(store, *args), store.wait()))
    as_a_new_process()


class Module(lightning.LightningModule):
    def __init__(self, stop_at=None, data_dir=None):
        super().__init__()
        self.save_hyperparameters("data_dir")
        self.layers, self.optimizer, self.scheduler = make_training(WIDTH)
        self.stop_at, self.seen = stop_at, []
        self.register_buffer("ends", torch.tensor(0))

    def training_step(self, batch, index):
        if self.global_step == self.stop_at:
            raise InterruptedError
        self.seen.append((self.current_epoch, index, batch[0].tolist()))
        return mse_loss(self.layers(batch[1]), batch[2])

    def on_train_batch_end(self, *_):
        self.ends += 1
        assert self.ends == self.global_step, "a checkpoint holds what this hook did in its last step"

    def configure_optimizers(self):
        return {"optimizer": self.optimizer, "lr_scheduler": {"scheduler": self.scheduler, "interval": "step"}}


def fit(module, folder, is_new_process=True, save_every=1, before=lambda *_: None, **length):
    if is_new_process:
        as_a_new_process()
    lightning.seed_everything(0, verbose=False)
    trainer = lightning.Trainer(**length, **QUIET)
    elasticjob.attach(trainer, global_batch=25, checkpoint_dir=folder, save_every=save_every)
    before(trainer, module, loader := DataLoader(data := make_data(), 25, sampler=DistributedSampler(data, 1, 0)))
    with pytest.raises(InterruptedError) if module.stop_at else contextlib.nullcontext():
        trainer.fit(module, loader)
    return module


def batches(first, last):
    numbered = enumerate(global_batches(make_data(), 25))
    return [(*divmod(step, 9), batch) for step, batch in itertools.islice(numbered, first, last)]


@pytest.mark.parametrize("length", [{"max_epochs": 3}, {"max_steps": 27}], ids=["epochs", "steps"])
def test_lightning_resumes_twice_in_the_epoch_after_a_finished_one(tmp_path, length):
    modules = [fit(Module(stop), tmp_path, **length) for stop in (5, 9, 13, 18, 18, 20, None, None)]
    assert [batch for module in modules for batch in module.seen] == batches(0, 27)
    torch.testing.assert_close(modules[-1].layers.state_dict(), weights_after(27, WIDTH))


def test_lightning_monitors_the_mean_of_a_whole_epoch_that_it_has_resumed(tmp_path):
    means = []

    class Plateau(Module):
        def training_step(self, batch, index):
            self.log("index", float(index), on_step=False, on_epoch=True, batch_size=1)
            return super().training_step(batch, index)

        def on_train_epoch_end(self):
            means.append(float(self.trainer.callback_metrics["index"]))

        def configure_optimizers(self):
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer, factor=0.5, patience=0)
            return {"optimizer": self.optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "index"}}

    *_, last = (fit(Plateau(stop), tmp_path, max_epochs=4) for stop in (5, 14, 23, 30))  # one stop in each epoch
    assert means == [4, 4, 4]
    assert last.optimizer.param_groups[0]["lr"] == 0.05 / 4


def test_each_of_two_fits_has_its_own_checkpoints(tmp_path):
    def two_fits(stop_at):
        first = fit(Module(), tmp_path, max_epochs=1)
        return first.seen, fit(Module(stop_at), tmp_path, is_new_process=False, max_epochs=1).seen

    assert two_fits(4) == (batches(0, 9), batches(0, 4))
    assert two_fits(None) == ([], batches(4, 9))


def test_lightning_resumes_with_a_path_among_its_hyperparameters_and_keeps_that(tmp_path):
    fit(Module(4, Path("data")), tmp_path, max_epochs=1)
    assert fit(Module(None, Path("data")), tmp_path, max_epochs=1).seen == batches(4, 9)
    saved = torch.load(tmp_path / "step-000000009/lightning.ckpt", weights_only=False)
    assert saved["hyper_parameters"] == {"data_dir": Path("data")}


@pytest.mark.parametrize("step", [4, 9])
def test_a_released_checkpoint_of_lightning_resumes(tmp_path, step):
    """They are from `fit` of a Module with a path, stopped after that step."""
    name = f"step-{step:09}"
    shutil.copytree(ROOT / "tests/unit/stored/lightning" / name, tmp_path / name)
    module = fit(Module(None, Path("data")), tmp_path, max_epochs=2)
    assert module.seen == batches(step, 18)
    torch.testing.assert_close(module.layers.state_dict(), weights_after(18, WIDTH))


def test_state_that_could_not_be_loaded_is_refused_at_the_first_step(tmp_path):
    class Unloadable(Module):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["vocabulary"] = Path("words")

    with pytest.raises(elasticjob.CheckpointError, match="holds pathlib"):
        fit(module := Unloadable(), tmp_path, save_every=100, max_epochs=1)
    assert len(module.seen) == 1


def test_lightning_keeps_an_optimizer_that_the_script_has_replaced(tmp_path):
    class Replacing(Module):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.trainer.strategy.setup_optimizers(self.trainer)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01 * (1 + self.current_epoch), momentum=0.9)

    fit(Replacing(22), tmp_path / "parts", max_epochs=3)
    resumed, whole = (fit(Replacing(), tmp_path / name, max_epochs=3) for name in ("parts", "whole"))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_tuners_trial_steps_are_not_a_training(tmp_path):
    def tune(trainer, module, loader):
        module.on_train_batch_end = lambda *_: None
        lightning.pytorch.tuner.Tuner(trainer).lr_find(module, loader, num_training=3, update_attr=False)

    fit(Module(), tmp_path / "saves", before=tune, max_epochs=1, default_root_dir=tmp_path)
    assert (tmp_path / "saves/step-000000009").is_dir()


def test_lightning_saves_by_itself_where_the_library_cannot_reach_the_state(tmp_path):
    def shard(trainer, module, loader):
        module.optimizer.consolidate_state_dict = lambda: None  # as ZeroRedundancyOptimizer has

    modules = [fit(Module(stop), tmp_path, before=shard, max_epochs=2) for stop in (4, 9, None)]
    assert [batch for module in modules for batch in module.seen] == batches(0, 18)
    torch.testing.assert_close(modules[-1].layers.state_dict(), weights_after(18, WIDTH))


def train(folder, stop_at=None, is_new_process=True, **settings):
    """Returns the steps that it took, and the weights."""
    if is_new_process:
        as_a_new_process()
    layers, optimizer, scheduler = make_training(WIDTH)
    taken = []

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = layers

        def forward(self, inputs, targets):
            if trainer.state.global_step == stop_at:
                raise InterruptedError
            taken.extend([trainer.state.global_step + 1] * self.training)
            return {"loss": mse_loss(layers(inputs), targets)}

    settings = {"max_steps": 12, "save_steps": 3, "max_grad_norm": 0, "seed": 0, "disable_tqdm": True, **settings}
    arguments = transformers.TrainingArguments(
        str(folder), per_device_train_batch_size=25, use_cpu=True, report_to=[], **settings
    )
    rows = [{"inputs": inputs, "targets": targets} for _, inputs, targets in make_data()]
    data = {"train_dataset": rows, "eval_dataset": rows[:8]}
    trainer = transformers.Trainer(Model(), arguments, optimizers=(optimizer, scheduler), **data)
    elasticjob.attach(trainer, global_batch=25)
    with pytest.raises(InterruptedError) if stop_at else contextlib.nullcontext():
        trainer.train()
    return taken, layers.state_dict()


def assert_resumes_after(step, folder, **settings):
    taken, weights = train(folder, **settings)
    assert taken == list(range(step + 1, 13))
    torch.testing.assert_close(weights, weights_after(12, WIDTH))


@pytest.mark.parametrize(
    "damage",
    [
        lambda checkpoint: (checkpoint / "optimizer.pt").unlink(),
        lambda checkpoint: (checkpoint / "scheduler.pt").unlink(),
        lambda checkpoint: (checkpoint / "model.safetensors").unlink(),
        lambda checkpoint: os.truncate(checkpoint / "model.safetensors", 600),
        lambda checkpoint: os.truncate(checkpoint / "rng_state.pth", 100),
        lambda checkpoint: (checkpoint / "trainer_state.json").write_text('{"global_step"'),
    ],
)
def test_trainer_resumes_from_its_newest_whole_checkpoint(tmp_path, damage):
    train(tmp_path, stop_at=10)
    damage(tmp_path / "checkpoint-9")
    assert_resumes_after(6, tmp_path)
    assert len(list(tmp_path.glob("damaged-checkpoint-9-*"))) == 1


def test_trainer_resumes_although_it_saves_only_the_model(tmp_path):
    train(tmp_path, stop_at=10, save_only_model=True)
    assert_resumes_after(9, tmp_path, save_only_model=True)
    assert sorted(path.name for path in tmp_path.glob("*checkpoint-*")) == [f"checkpoint-{n}" for n in (12, 3, 6, 9)]


@pytest.mark.parametrize("saves", ["steps", "no"])
def test_each_of_two_trainers_has_its_own_checkpoints(tmp_path, saves):
    assert_resumes_after(0, tmp_path, save_strategy=saves)
    train(tmp_path, stop_at=7, is_new_process=False)
    assert_resumes_after(12, tmp_path, save_strategy=saves)
    assert_resumes_after(6, tmp_path, is_new_process=False)
    assert (tmp_path / "training-2/checkpoint-12").is_dir()


def test_a_finished_trainer_that_keeps_only_its_best_checkpoint_trains_no_more(tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 3, "label_names": ["targets"], "prediction_loss_only": True}
    settings |= {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}
    (_, best), (taken, again) = train(tmp_path, **settings), train(tmp_path, **settings)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]
    assert taken == []
    torch.testing.assert_close(again, best)


def test_a_sharded_trainer_saves_its_last_step_by_itself(tmp_path, monkeypatch):
    monkeypatch.setattr("elasticjob.upstream.transformers.is_sharded", lambda trainer: True)
    train(tmp_path, stop_at=8)
    assert_resumes_after(6, tmp_path, save_strategy="no")
    assert_resumes_after(12, tmp_path, save_strategy="no")
    assert not (tmp_path / "_elasticjob").exists()


def test_a_trainer_that_lacks_a_name_runs_without_the_library_and_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(transformers.Trainer, "_load_rng_state")
    assert train(tmp_path, max_steps=2, save_strategy="no")[0] == [1, 2]
    assert "lacks _load_rng_state. ElasticJob is tested with transformers 4.57 to" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_same_on_the_oldest_releases(cluster):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "not oldest_releases"]
    assert (
        " passed"
        in run("env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", f"PYTHONPATH={older_frameworks(cluster)}", *command).stdout
    )
