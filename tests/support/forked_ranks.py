"""Runs a script's ranks as forks of a process that has imported the frameworks, so that a start takes a moment."""

import functools
import gc
import multiprocessing
import multiprocessing.connection
import os
import runpy
import sys
import traceback

from tests.support.loopback import free_port

_TRAINERS = ("transformers.trainer", "lightning.pytorch.trainer.trainer")
_PRELOADED = [
    *_TRAINERS,
    "elasticjob.training",
    "datasets",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "bert")),
    __name__,
]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(_PRELOADED)


def _attach_to_each():
    """As in a job, but with no agent to hand the state to. So each step is saved, and at once."""
    from elasticjob.boot import startup
    from elasticjob.training.adapters import lightning
    from elasticjob.training.stores.folder import FolderStore

    write = FolderStore.write
    FolderStore.write = lambda store, *args: (write(store, *args), store.wait())
    lightning.LightningAdapter.save_steps = property(lambda _: 1, lambda *_: None)
    startup.attach_to_trainers()


def _rank(argv, env):
    gc.freeze()  # Trainer collects garbage, which would take most of its time
    os.environ.update(env)
    if "HF_HOME" in env:  # it was read at the import
        sys.modules["datasets"].config.HF_DATASETS_CACHE = env["HF_HOME"]
        sys.modules["datasets"].config.HF_HUB_OFFLINE = sys.modules["huggingface_hub"].constants.HF_HUB_OFFLINE = True
    multiprocessing.set_start_method("fork", force=True)  # for a DataLoader's workers
    folder, sys.argv = os.path.dirname(argv[0]), argv  # noqa: PTH120
    sys.path[:0] = filter(None, [folder, env.get("PYTHONPATH")])
    output = os.open(f"{folder}/output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if "ELASTICJOB_ATTACH" in env:
        _attach_to_each()
    try:
        runpy.run_path(argv[0], run_name="__main__")
    except InterruptedError:
        sys.modules["torch.distributed"].barrier()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)


class RankFailed(Exception):
    """Its text is the end of the ranks' output."""


def run_ranks(run, world, script, *arguments, **variables):
    """With the variables that torchrun would set for pods of one process."""
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": world, "GROUP_WORLD_SIZE": world}
    env |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "TORCHELASTIC_RUN_ID": "forked", "GLOO_SOCKET_IFNAME": "lo"}
    start = functools.partial(_context.Process, target=_rank)
    processes = []
    for rank in range(world):
        own = {**env, **variables, "RANK": rank, "GROUP_RANK": rank, "POD": f"rank-{rank}"}
        processes.append(start(args=[[str(run.folder / script), *arguments], {k: str(v) for k, v in own.items()}]))
        processes[-1].start()
    try:
        while running := [each.sentinel for each in processes if each.exitcode is None]:
            assert multiprocessing.connection.wait(running, 120), (run.folder / "output").read_text()[-4000:]
            if any(each.exitcode for each in processes):
                raise RankFailed((run.folder / "output").read_text()[-6000:])
    finally:
        for each in processes:
            each.kill()
