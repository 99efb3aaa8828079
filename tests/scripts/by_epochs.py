"""Usage: by_epochs.py CASE... [--resume FILE]   A loop in the manner of timm's: epochs, and an option to resume."""

import argparse
import time

import torch
import torch.distributed as dist
import tqdm
from control import FOLDER, log, make_data, make_model
from recording import record_batch, record_end, record_step
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("cases", nargs="*")
parser.add_argument("--resume")
args = parser.parse_args()
CASES, EPOCHS = set(args.cases), 6


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        waiting = None
        for batch in self.loader:
            if waiting:
                yield waiting
            waiting = batch
        yield waiting


dist.init_process_group("gloo")
torch.manual_seed(0)
world, data = dist.get_world_size(), make_data(60)
sampler = DistributedSampler(data)
loader = DataLoader(data, 6 // world if "fixed-batch" in CASES else 3, sampler=sampler)
model = torch.nn.parallel.DistributedDataParallel(make_model(4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
passes = 4 if "accumulating" in CASES else 1
last_update, first_epoch = EPOCHS * -(-len(loader) // passes), 0
epochs = -(-60 // len(loader)) if "epochs-by-size" in CASES else EPOCHS
if args.resume:
    saved = torch.load(args.resume)
    model.module.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_epoch = saved["epoch"] + 1
log("start", resume=args.resume)

track, counts = lambda items: items, {"updates": first_epoch * len(loader)}
if "track" in CASES:
    import elasticjob

    track = elasticjob.Run(model, optimizer, extra={"counts": counts}).track

output = FOLDER / "saves" / f"run-{time.time_ns()}"
for epoch in track(range(first_epoch, epochs)):
    sampler.set_epoch(epoch)
    batches = track(iter(loader) if "opaque" in CASES else Prefetcher(loader) if "prefetching" in CASES else loader)
    for index, (numbers, inputs, targets) in enumerate(tqdm.tqdm(batches, disable=False), start=1):
        rate = 0.05 * (1 - (epoch / EPOCHS if "rate-by-epoch" in CASES else counts["updates"] / last_update))
        optimizer.param_groups[0]["lr"] = rate
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        record_batch(counts["updates"] + 1, numbers.tolist(), loss).backward()
        if index % passes == 0 or index == len(loader):
            optimizer.step()
            optimizer.zero_grad()
            counts["updates"] += 1
            record_step(counts["updates"], rate)
    if dist.get_rank() == 0 and "track" not in CASES:
        output.mkdir(parents=True, exist_ok=True)
        saved = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        torch.save(saved, output / "last.pth.tar")
record_end(model.module.state_dict(), step=counts["updates"])
dist.destroy_process_group()
