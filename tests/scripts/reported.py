"""Failures of kinds that people have reported of distributed PyTorch. The argument names one."""

import argparse
import ctypes
import multiprocessing
import os
import resource
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

rank, folder = int(os.environ["RANK"]), Path(os.environ["FOLDER"])


def set_up(module=None, **options):
    dist.init_process_group("gloo")
    model = DistributedDataParallel(module or torch.nn.Linear(4, 4), **options)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def train(model, optimizer, batches, after_each=lambda step, batch: None):
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        model(torch.randn(8, 4, requires_grad=True)).square().mean().backward()
        optimizer.step()
        after_each(step, batch)
        time.sleep(0.01)


class Samples(torch.utils.data.Dataset):
    def __init__(self, read=lambda index: None):
        self.read = read

    def __len__(self):
        return 2000

    def __getitem__(self, index):
        self.read(index)
        return torch.ones(4)


def unequal_shards():
    train(*set_up(), range(20 + 5 * (rank == 0)))
    dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1))


def stops_early_alone():
    model, optimizer = set_up()
    for epoch in range(5):
        train(model, optimizer, range(10))
        if rank == 1 and epoch == 2:  # its own validation loss has stopped falling
            break


def evaluates_through_ddp():
    model, optimizer = set_up(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)))
    train(model, optimizer, range(20))
    if rank == 0:
        with torch.no_grad():
            model(torch.randn(8, 4))
    dist.barrier()


def killed():
    train(*set_up(), range(99), lambda step, _: rank == 1 and step == 20 and os.kill(os.getpid(), signal.SIGKILL))


def native_kernel(step, batch):
    if rank == 1 and step == 20:
        ctypes.string_at(0)


def segmentation_fault():
    train(*set_up(), range(99), native_kernel)


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.boxes, self.masks, self.calls = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), 0

    def forward(self, batch):
        self.calls += 1
        return self.boxes(batch) if rank == 1 and self.calls == 20 else self.boxes(batch) + self.masks(batch)


def unused_in_some_batches():
    train(*set_up(TwoHeads()), range(99))


def nccl_internal_error():
    """Only the text: the real error needs GPUs."""
    set_up()
    raise RuntimeError(
        "NCCL error in: ProcessGroupNCCL.cpp:891, internal error, NCCL version 21.0.3\n"
        "ncclInternalError: Internal check failed."
    )


def own_address():
    held = socket.socket()  # so that the port is never another program's
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = map(str, held.getsockname())
    train(*set_up(), range(99))


def rank_beyond_the_world():
    dist.init_process_group("gloo", rank=rank + 1, world_size=2)


def some_see_a_checkpoint():
    model, optimizer = set_up()
    if rank == 0:
        dist.broadcast_object_list([{"step": 7}], 0)
    train(model, optimizer, range(99))


def shards_without_metadata():
    import torch.distributed.checkpoint as shards

    model, _ = set_up()
    (folder / "step-7").mkdir(exist_ok=True)
    shards.load(model.state_dict(), checkpoint_id=folder / "step-7")


def too_many_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    kept = []
    train(*set_up(), DataLoader(Samples(), num_workers=1), lambda _, batch: rank == 0 and kept.append(batch))


def loader_killed():
    samples = Samples(lambda index: rank == 1 and index == 20 and os.kill(os.getpid(), signal.SIGKILL))
    train(*set_up(), DataLoader(samples, num_workers=1))


def loader_deadlock():
    (lock := threading.Lock()).acquire()  # a worker is forked while it is held
    samples = Samples(lambda index: rank == 1 and index == 20 and lock.acquire())
    train(*set_up(), DataLoader(samples, num_workers=1, multiprocessing_context=multiprocessing.get_context("fork")))


def models_differ():
    train(*set_up(torch.nn.Linear(4, 4, bias=rank == 0)), range(99))


class Checkpointed(torch.nn.Linear):
    def forward(self, batch):
        for _ in range(2):
            batch = checkpoint(super().forward, batch, use_reentrant=True)
        return batch


def marked_twice():
    train(*set_up(torch.nn.Sequential(torch.nn.Linear(4, 4), Checkpointed(4, 4))), range(99))


def local_rank_flag():
    parser = argparse.ArgumentParser()
    parser.add_argument("case")
    parser.add_argument("--local_rank", type=int)
    parser.parse_args()


def no_process_group():
    DistributedDataParallel(torch.nn.Linear(4, 4))


def each_makes_the_folder():
    model, optimizer = set_up()
    (folder / "run").mkdir()
    train(model, optimizer, range(99))


def reads_during_a_save():
    model, optimizer = set_up()
    train(model, optimizer, range(20))
    path = folder / "best.pt"
    if rank == 0:
        torch.save(model.state_dict(), folder / "whole")
        with path.open("wb", buffering=0) as file:
            file.write((folder / "whole").read_bytes()[:500])
            time.sleep(600)  # a slow volume
    while not (path.exists() and path.stat().st_size):
        time.sleep(0.01)
    torch.load(path)


globals()[sys.argv[-1]]()
