"""`spec.resume` takes the newest checkpoint that is whole."""

import os

import pytest
import safetensors.torch
import torch

from elasticjob.agent.resume_args import newest_whole


def save(path, age):
    path.parent.mkdir(parents=True, exist_ok=True)
    weights = {"weight": torch.zeros(300)}
    (safetensors.torch.save_file if path.suffix == ".safetensors" else torch.save)(weights, path)
    for each in (path, path.parent):
        os.utime(each, (1000 - age, 1000 - age))
    return path


@pytest.mark.parametrize("name", ["last.pth.tar", "last.pt", "model.safetensors", "my last (2) $HOME.ckpt"])
@pytest.mark.parametrize("left", [0, 2, 600])
@pytest.mark.parametrize("is_folder", [False, True])
def test_a_checkpoint_that_was_cut_short_is_passed_over(tmp_path, name, left, is_folder):
    _, whole, cut = (save(tmp_path / f"run-{number}" / name, age) for number, age in ((3, 30), (1, 20), (2, 10)))
    pattern = "run-*" if is_folder else f"*/{name}"
    assert newest_whole(tmp_path, pattern) == (cut.parent if is_folder else cut)
    os.truncate(cut, left)
    assert newest_whole(tmp_path, pattern) == (whole.parent if is_folder else whole)


def test_neither_a_broken_link_nor_a_copy_of_ours_is_a_match(tmp_path):
    save(tmp_path / "kept-by-elasticjob/round-2/last.pt", 0)
    (tmp_path / "last.pt").symlink_to("gone.pt")
    assert newest_whole(tmp_path, "**/last.pt") is None
    assert newest_whole(tmp_path / "not made yet", "*") is None
