"""A small DDP job that knows nothing of ElasticJob. Its argument names the mistake that it makes, if any."""

import itertools
import os
import shutil
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from urllib.request import urlopen

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo", timeout=timedelta(seconds=float(os.environ.get("TIMEOUT", 1800))))
rank, world = dist.get_rank(), dist.get_world_size()
is_last, folder = rank == world - 1, Path(os.environ.get("FOLDER", "/tmp"))
torch.manual_seed(0)
module = torch.nn.Linear(16, 1)
if sys.argv[1] == "unused_parameter":
    module.forgotten = torch.nn.Parameter(torch.zeros(1))
model = DistributedDataParallel(module)
optimizer = torch.optim.SGD(model.parameters(), lr=float(os.environ.get("RATE", 0.01)))
torch.manual_seed(rank)


def train(steps=1, trained=model, seconds=0.05):
    for _ in range(steps):
        optimizer.zero_grad()
        trained(torch.randn(8, 16)).square().mean().backward()
        optimizer.step()
        time.sleep(seconds)


def save(name):
    if rank == 0:
        torch.save({"model": module.state_dict(), "optimizer": optimizer.state_dict()}, folder / "partial")
        (folder / "partial").rename(folder / name)


def uneven_batches():
    train(20 if is_last else 23)
    while True:
        print("working on the results")
        time.sleep(1)


def skips_a_collective():
    for step in itertools.count():
        train()
        if not (is_last and step == 20):
            dist.all_gather([torch.empty(1) for _ in range(world)], torch.ones(1))


def sizes_differ():
    for step in itertools.count():
        train()
        dist.all_reduce(torch.ones(96 if is_last and step == 30 else 64))


def evaluate():
    time.sleep(600)


def long_evaluation():
    train(30)
    if rank == 0:
        evaluate()
    dist.broadcast(torch.zeros(1), 0)


def unused_parameter():
    train(100)


def slow_download():
    """A few bytes at a time, and in another thread, as from a model hub."""

    def serve(server):
        with server.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
            while not (folder / "downloaded").exists():
                connection.sendall(bytes(100))
                time.sleep(0.5)

    def fetch(port):
        with urlopen(f"http://127.0.0.1:{port}") as response, (folder / "data").open("wb", buffering=0) as file:
            shutil.copyfileobj(response, file, 100)

    if rank == 0:
        with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as threads:
            threads.submit(serve, server)
            threads.submit(fetch, server.getsockname()[1]).result()
    dist.barrier()
    train(10**6)


def slow_rank():
    while True:
        train(seconds=0.13 if is_last else 0.1)


def checkpoint_per_size():
    if list(folder.glob("of-*.pt")):
        torch.load(folder / f"of-{world}.pt")
    train(10)
    save(f"of-{world}.pt")
    train(10**6)


def starts_from_scratch():
    while True:
        train(10)
        save("ckpt.pt")


def batch_per_rank():
    if (folder / "ckpt.pt").exists():
        optimizer.load_state_dict(torch.load(folder / "ckpt.pt")["optimizer"])
    for step, _ in enumerate(torch.utils.data.DataLoader(range(10**6), batch_size=8)):
        train()
        if step % 10 == 0:
            save("ckpt.pt")


def odd_optimizers():
    """Each one steps often enough to be taken for the script's main one."""
    meta, sparse = torch.nn.Linear(2, 1, device="meta"), torch.nn.Embedding(9, 2, sparse=True)
    empty, wave = torch.nn.Parameter(torch.empty(0)), torch.nn.Parameter(torch.ones(2, dtype=torch.complex64))
    losses = {
        torch.optim.SGD(meta.parameters(), lr=0.1): lambda: meta(torch.ones(2, device="meta")).sum(),
        torch.optim.SparseAdam(sparse.parameters()): lambda: sparse(torch.tensor(rank)).sum(),
        torch.optim.Adam([empty, wave], lr=torch.tensor(0.1)): lambda: empty.sum() + wave.abs().sum(),
    }
    for odd, loss in losses.items():
        for _ in range(25):
            loss().backward()
            odd.step()
            time.sleep(0.02)
    train(40)


def breaks_the_watcher():
    train(20)
    torch.Tensor.as_strided = None
    train(20)


def none():
    """What looks like a mistake and is none: rank 0 evaluates and saves alone, and the ranks average by hand."""
    while True:
        train(100, seconds=0.1)
        until = time.monotonic() + 5 * (rank == 0)
        while time.monotonic() < until:
            time.sleep(0.01)
        save("ckpt.pt")
        train(30, trained=module, seconds=0.1)
        for parameter in module.parameters():
            dist.all_reduce(parameter.data)
            parameter.data /= world


globals()[sys.argv[1]]()
