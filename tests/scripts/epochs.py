"""Nested tracked loops that end: short epochs, a validation on rank 0, a scheduler for each epoch, and an export."""

import os
import time

import finite
import torch
import torch.distributed as dist
from control import FOLDER, log, obey

import elasticjob

parser = finite.make_parser()
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--reads-rank", action="store_true", help="which leads to the hand-over")
parser.add_argument("--closure", action="store_true")
parser.add_argument("--folds", type=int, default=1)
parser.add_argument("--break-at", type=int)
parser.add_argument("--saves-before-break", action="store_true")
parser.add_argument("--save-every", type=int)
parser.add_argument("--ballast-megabytes", type=int, default=0, help="more state, which costs a step nothing")
args = parser.parse_args()


def wrap(model):
    if not args.fsdp:
        return torch.nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))


class Fold:
    def __init__(self, number):
        self.number = number
        self.model, self.optimizer, self.scheduler = finite.make_training(number, wrap)
        extra = {"scheduler": self.scheduler}
        if args.ballast_megabytes:
            extra["ballast"] = {"values": torch.ones(250_000 * args.ballast_megabytes)}
        self.run = elasticjob.Run(self.model, self.optimizer, extra=extra, save_every=args.save_every)

    def obey(self, moment, step):
        obey(moment, {**globals(), "fold": self.number, "step": step})

    def train(self):
        run, data = self.run, finite.make_data(self.number)
        loader = torch.utils.data.DataLoader(data, batch_sampler=elasticjob.Sampler(data, finite.GLOBAL_BATCH))
        for epoch in run.track(range(args.epochs)):
            for batch in run.track(loader):
                self.take_step(epoch, batch)
                if run.step == args.break_at:
                    if args.saves_before_break:
                        run.save()
                    return
            self.validate()
            self.scheduler.step()
            log("epoch_end", step=run.step)
            if finite.is_last(run.step):
                run.save()
                return

    def take_step(self, epoch, batch):
        step = self.run.step + 1

        def closure():
            log("begun", step=step)
            self.obey("step", step)
            time.sleep(args.step_seconds)
            self.optimizer.zero_grad()
            finite.loss_of(self.model, *batch).backward()

        if args.closure:
            self.optimizer.step(closure)
        else:
            closure()
            self.optimizer.step()
        if self.run.step == step:
            finite.log_step(step, self.run.world_size, epoch=epoch, fold=self.number)
            self.obey("update", step)

    def validate(self):
        checksum = finite.checksum(self.model)
        if self.run.rank == 0:
            self.obey("evaluation", self.run.step)
            log("evaluated", step=self.run.step, checksum=checksum, fold=self.number)

    def export(self):
        self.obey("export", self.run.step)
        weights = getattr(self.model, "module", self.model).state_dict()
        if args.fsdp:
            weights = {name: weight.full_tensor() for name, weight in weights.items()}
        if self.run.rank == 0:
            torch.save(weights, FOLDER / f"weights-{self.number}.pt")


obey("start", globals())
dist.init_process_group("gloo")
log("start", pid=os.getpid(), rank_read=args.reads_rank and dist.get_rank())
for number in range(args.folds):
    fold = Fold(number)
    fold.train()
    fold.export()
log("end")
