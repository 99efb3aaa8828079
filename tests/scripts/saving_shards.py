"""Usage: saving_shards.py FOLDER. Four ranks save shards that are uneven, empty or held twice, and check the result."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from elasticjob.training.group.process_group import ProcessGroup
from elasticjob.training.stores.shard_files import write_shards
from elasticjob.upstream import distributed_checkpoint as shards

FOLDER = Path(sys.argv[1])
WHOLE = {"a.uneven": torch.randn(5, 3), "one row": torch.randn(1, 2).bfloat16(), "large": torch.randn(1 << 18)}

rank = next((rank for rank in (1, 2, 3) if not os.fork()), 0)
dist.init_process_group("gloo", f"file://{FOLDER}/store", rank=rank, world_size=4)
mesh = init_device_mesh("cpu", (2, 2))
tensors = {name: distribute_tensor(whole.clone(), mesh, [Replicate(), Shard(0)]) for name, whole in WHOLE.items()}
group = ProcessGroup(rank, 4, dist.new_group(backend="gloo"))


def save(name):
    try:
        return write_shards(shards.ShardWriter(FOLDER / name, tensors), FOLDER / name, group)
    except OSError as error:
        return error.strerror


def assert_whole(name, read):
    found = {name: torch.empty_like(whole) for name, whole in WHOLE.items()}
    read(FOLDER / name, found)
    torch.testing.assert_close(found, WHOLE, rtol=0, atol=0)


dcp.save(tensors, checkpoint_id=FOLDER / "by torch/shards")
assert_whole("by torch", shards.read)

dist.distributed_c10d._tensor_to_object = None  # through which torch unpickles what a peer has sent
writer = shards.ShardWriter(FOLDER / "ours", tensors)
tensors["large"].to_local().zero_()  # training goes on
files = write_shards(writer, FOLDER / "ours", group)
assert_whole("ours", shards.read)
assert_whole(
    "ours", lambda path, found: dcp.load_state_dict(found, dcp.FileSystemReader(path / "shards"), no_dist=True)
)
if rank == 0:
    written = list((FOLDER / "ours/shards").iterdir())
    assert sorted(files) == sorted(f"shards/{path.name}" for path in written)
    assert sum(path.stat().st_size for path in written) < 1.1 * WHOLE["large"].nbytes

(FOLDER / "blocked/shards/__2_0.distcp").mkdir(parents=True, exist_ok=True)
assert save("blocked") == "Is a directory"

if rank == 3:
    os._exit(0)
assert save("lost") == "a rank was lost during the save"
os._exit(0 if rank else sum(bool(os.wait()[1]) for _ in range(3)))
