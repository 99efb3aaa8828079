"""The tests' model and step, written for torchft. Each process is a replica group of its own."""

import datetime
import os
import socket
import time

import torch
import torchft
from control import POD, log, make_model

socket.gethostname = lambda: "localhost"  # where its peers fetch state from
store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
model = make_model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def load(state):
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


manager = torchft.Manager(
    pg=torchft.ProcessGroupGloo(timeout=datetime.timedelta(seconds=float(os.environ["COLLECTIVE_SECONDS"]))),
    load_state_dict=load,
    state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
    min_replica_size=2,
    rank=0,
    world_size=1,
    store_addr="127.0.0.1",
    store_port=store.port,
    replica_id=POD,
    hostname="127.0.0.1",
)
managed = torchft.Optimizer(manager, optimizer)
log("start")
while True:
    before = manager.current_step()
    managed.zero_grad()
    model(torch.randn(32, 64)).square().mean().backward()
    time.sleep(0.05)
    # Its DistributedDataParallel fails an assertion when a peer is lost.
    gradients = [parameter.grad for parameter in model.parameters()]
    flat = torch.nn.utils.parameters_to_vector(gradients)
    manager.allreduce(flat).wait()
    torch.nn.utils.vector_to_parameters(flat, gradients)
    managed.step()
    if manager.current_step() > before and manager.is_participating():
        place = {"rank": manager.participating_rank(), "world": manager.num_participants()}
        log("step", step=manager.current_step(), group=manager._quorum_id, **place)
