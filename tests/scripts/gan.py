"""A tracked loop with two optimizers. The critic's, which steps first, is in `extra`."""

import os
import time

import finite
import torch
import torch.distributed as dist
from control import FOLDER, log, obey
from torch.nn.parallel import DistributedDataParallel

import elasticjob

parser = finite.make_parser()
parser.add_argument("--fused", action="store_true", help="such an update does not raise a tensor's version")
parser.add_argument("--save-every", type=int)
args = parser.parse_args()

obey("start", globals())
dist.init_process_group("gloo")
(generator, generator_optimizer, _), (critic, critic_optimizer, _) = (
    finite.make_training(seed, DistributedDataParallel, fused=args.fused) for seed in (0, 1)
)
extra = {"critic": critic, "critic_optimizer": critic_optimizer}
run = elasticjob.Run(generator, generator_optimizer, extra=extra, save_every=args.save_every)
data = finite.make_data()
loader = torch.utils.data.DataLoader(data, batch_sampler=elasticjob.Sampler(data, finite.GLOBAL_BATCH))
log("start", pid=os.getpid())

for _ in run.track(range(args.epochs)):
    for noise, real in run.track(loader):
        step = run.step + 1
        time.sleep(args.step_seconds)
        critic_optimizer.zero_grad()
        finite.critic_loss(generator.module, critic, noise, real).backward()
        critic_optimizer.step()
        log("half_step", step=step)
        obey("between_updates", globals())
        generator_optimizer.zero_grad()
        finite.generator_loss(generator, critic.module, noise).backward()
        generator_optimizer.step()
        if run.step == step:
            finite.log_step(step, run.world_size)
    if finite.is_last(run.step):
        run.save()
        break

if run.rank == 0:
    torch.save([generator.module.state_dict(), critic.module.state_dict()], FOLDER / "weights-0.pt")
log("end")
