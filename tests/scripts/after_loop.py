"""An export that uses a variable from the tracked loop, which a process that resumes after the loop never sets."""

import finite
import torch
import torch.distributed as dist
from control import log, obey

import elasticjob

dist.init_process_group("gloo")
model, optimizer, _ = finite.make_training(wrap=torch.nn.parallel.DistributedDataParallel)
run = elasticjob.Run(model, optimizer)
for _ in run.track(range(3)):
    optimizer.zero_grad()
    last_loss = finite.loss_of(model, *finite.make_data().tensors)
    last_loss.backward()
    optimizer.step()
obey("export", globals())
log("end", loss=last_loss.item())
