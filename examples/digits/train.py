"""Learn scikit-learn's handwritten digits with DDP. Nothing here is particular to ElasticJob.

A script is elastic when it takes its rank and world size from torchrun, counts steps in a way that does not depend
on the world size, and resumes from a checkpoint that one rank writes atomically.
"""

import argparse
import time
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

GLOBAL_BATCH = 120
HELD_OUT = 300


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True, help="a file on a volume that all pods share")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--step-seconds", type=float, default=0.05, help="slows this tiny model down, for watching")
    return parser.parse_args()


def save(state: dict[str, object], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    torch.save(state, partial)
    partial.replace(path)


def main() -> None:
    args = parse_arguments()
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    digits = load_digits()
    images, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)

    done = 0
    if args.checkpoint.exists():
        state = torch.load(args.checkpoint, weights_only=True)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    print(f"rank {rank} of {world_size} starts after step {done}")

    replicated = DistributedDataParallel(model)
    for step in range(done + 1, args.steps + 1):
        # The step alone decides the batch, so the run learns the same at any world size.
        batch = torch.randperm(len(labels) - HELD_OUT, generator=torch.Generator().manual_seed(step))[:GLOBAL_BATCH]
        mine = batch[rank::world_size]
        loss = nn.functional.cross_entropy(replicated(images[mine]), labels[mine], reduction="sum")
        loss = loss * world_size / GLOBAL_BATCH
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(args.step_seconds)
        if step % args.save_every == 0:
            if rank == 0:
                save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, args.checkpoint)
            print(f"step {step} world {world_size} loss {loss.item():.3f}")

    with torch.no_grad():
        accuracy = (model(images[-HELD_OUT:]).argmax(1) == labels[-HELD_OUT:]).float().mean()
    print(f"accuracy on {HELD_OUT} unseen digits: {accuracy:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
