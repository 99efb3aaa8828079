"""The private names and patches of torch inside a training process.

Torch is imported late: training processes load this module before the script has set its environment.
"""

from __future__ import annotations

import _thread
import contextlib
import copy
import functools
import json
import math
import socket
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

from elasticjob.upstream.support import Library

READY_BACKEND = "elasticjob"
LIBRARY = Library("torch", "2.1", "2.16")

_ready_backends: dict[object, Any] = {}  # a group of a registered backend cannot count collectives, but its gloo can
_abort_handlers: list[object] = []  # C holds only their addresses


def collectives_started() -> int:
    """The total over all of this process's groups."""
    try:
        groups = list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map)
        counters = (_ready_backends.get(group, group) for group in groups)
        return sum(counter._get_sequence_number_for_group() for counter in counters)
    except (KeyError, AttributeError, RuntimeError):  # not imported yet, or a backend that does not count
        return 0


def _recorder(*names: str) -> list[Callable[..., bytes]]:
    """The flight recorder has one dump for gloo, from torch 2.8 on, and one for NCCL."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    return [getattr(c10d, name) for name in names if hasattr(c10d, name)]


def collective_counters() -> dict[str, tuple[int, int]]:
    """How many collectives each group has begun and finished."""
    return {
        f"{index} {group}": (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for index, dump in enumerate(_recorder("_dump_fr_trace_json", "_dump_nccl_trace_json"))
        for group, status in (json.loads(dump(False, False)).get("pg_status") or {}).items()
    }


@contextlib.contextmanager
def _compiler_hidden() -> Iterator[None]:
    """To name the recorder's frames, torch looks for its compiler, and so imports it. That takes seconds."""
    torch, thread = vars(sys.modules["torch"]), _thread.get_ident()
    import_lazily = torch["__getattr__"]

    def unless_compiler(name: str) -> Any:
        if name == "_inductor" and _thread.get_ident() == thread:
            raise AttributeError(name)
        return import_lazily(name)

    torch["__getattr__"] = unless_compiler
    try:
        yield
    finally:
        torch["__getattr__"] = import_lazily


def recorded_collectives() -> list[dict[str, Any]]:
    """With their Python frames, which only the pickled dump has. It comes from this very process."""
    import pickle

    dumps = []
    for dump in _recorder("_dump_fr_trace", "_dump_nccl_trace"):
        with _compiler_hidden():
            dumps.append(pickle.loads(dump()))
    entries = [entry for dump in dumps for entry in dump.get("entries", []) if "collective_seq_id" in entry]
    return sorted(entries, key=lambda entry: entry["time_created_ns"])


def before_native_abort(action: Callable[[], None]) -> Callable[[], None]:
    """Runs the action when a thread of gloo is about to end the process with an uncaught C++ error.

    That needs the GIL, which a thread that is stuck in CUDA may hold for ever. Returns what ends the watch.
    """
    import ctypes

    handler_type = ctypes.CFUNCTYPE(None)
    set_terminate = ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"]
    set_terminate.argtypes, set_terminate.restype = [handler_type], handler_type

    def act_and_abort() -> None:
        action()
        original()

    _abort_handlers.append(handler_type(act_and_abort))
    original = set_terminate(_abort_handlers[-1])
    return lambda: set_terminate(original) and None


def local_part(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def is_dense_float(tensor: Any) -> bool:
    """Whether its values lie side by side in memory, as plain numbers."""
    local, torch = local_part(tensor), sys.modules["torch"]
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.layout != torch.strided:
        return False
    is_dense = local.is_contiguous() or local.is_contiguous(memory_format=torch.channels_last)
    return bool(is_dense and local.is_floating_point())


def lets_replicas_differ(ddp: Any) -> bool:
    """Just before a step: whether this DDP is used for local SGD, through its hook or through `no_sync`."""
    has_hook = any("localsgd" in getattr(hook, "__name__", "").lower().replace("_", "") for hook, _ in ddp._comm_hooks)
    return has_hook or not (ddp.require_backward_grad_sync and ddp.require_forward_param_sync)


def has_run_forward(ddp: Any) -> bool:
    return bool(getattr(ddp, "_lazy_init_ran", True))


def is_skipped_by_scaler(optimizer: Any) -> bool:
    """A fused optimizer is called whatever its gradients are."""
    return not getattr(optimizer, "_step_supports_amp_scaling", False)


def loader_iterator(dataloader_module: ModuleType) -> type:
    kind: type = dataloader_module._BaseDataLoaderIter
    return kind


def batch_size_of(batches: Any) -> int:
    """Of the DataLoader that this iterator is from. 0 if it has none."""
    size = getattr(getattr(batches, "_index_sampler", None), "batch_size", 0)
    return size if isinstance(size, int) else 0


def has_built_a_graph() -> bool | None:
    """Whether the calling thread ever ran a forward pass with gradients. None if that cannot be known."""
    nodes_made = getattr(sys.modules.get("torch.autograd"), "_get_sequence_nr", None)
    return None if nodes_made is None else bool(nodes_made())


def after_first_optimizer_step(optimizer_module: ModuleType, action: Callable[[], None]) -> None:
    """Removes itself afterwards. A public hook cannot remove itself while torch iterates over the hooks."""
    base = optimizer_module.Optimizer
    original = getattr(base, "_optimizer_step_code", None)  # a marker for the profiler, called after each step

    def once(optimizer: object) -> None:
        base._optimizer_step_code = original
        action()
        if original:
            original(optimizer)

    base._optimizer_step_code = once


def before_first_backward(action: Callable[[], None]) -> None:
    """Removes itself afterwards. Tensor.backward also calls this function."""
    autograd = sys.modules["torch.autograd"]
    original = autograd.backward

    @functools.wraps(original)
    def once(*args: object, **kwargs: object) -> object:
        if autograd.backward is once:
            vars(autograd)["backward"] = original
        action()
        return original(*args, **kwargs)

    vars(autograd)["backward"] = once


@contextlib.contextmanager
def scaled_backward(factor: float) -> Iterator[None]:
    """Multiplies the loss of each `loss.backward()`. Activation checkpointing calls that again, from inside."""
    autograd = sys.modules["torch.autograd"]
    original, depth = autograd.backward, 0

    def backward(tensors: Any, *args: object, **kwargs: object) -> None:
        nonlocal depth
        depth += 1
        try:
            original(tensors * factor if depth == 1 and hasattr(tensors, "grad_fn") else tensors, *args, **kwargs)
        finally:
            depth -= 1

    if not math.isclose(factor, 1):
        vars(autograd)["backward"] = backward
    try:
        yield
    finally:
        if autograd.backward is backward:
            vars(autograd)["backward"] = original


def has_cuda() -> bool:
    """Whether torch is loaded, in a build for GPUs."""
    version = sys.modules.get("torch.version")
    return version is not None and bool(version.cuda or version.hip)


def has_started_cuda() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))


def parent_started_cuda() -> bool:
    """In a forked process: whether its parent had started CUDA."""
    return bool(sys.modules["torch.cuda"]._is_in_bad_fork())


def is_listening(address: str, port: int, timeout: float = 1.0) -> bool:
    try:
        socket.create_connection((address, port), timeout).close()
    except OSError:
        return False
    return True


def before_each_store(rendezvous_module: ModuleType, action: Callable[[str, int, int], None]) -> None:
    """`action` gets the address, the port and the rank with which a process group is about to connect."""
    create = getattr(rendezvous_module, "_create_c10d_store", None)

    def act_and_create(address: str, port: int, rank: int, *args: object, **kwargs: object) -> object:
        action(address, port, rank)
        return create and create(address, port, rank, *args, **kwargs)

    vars(rendezvous_module)["_create_c10d_store"] = act_and_create


def connect_to_stores_without_backoff(rendezvous_module: ModuleType) -> None:
    """A rank that is ready a moment before rank 0 would sleep for up to a second before it tried the store again."""

    def wait_for_rank_zero(address: str, port: int, rank: int) -> None:
        deadline = time.monotonic() + 5
        while rank and time.monotonic() < deadline and not is_listening(address, port):
            time.sleep(0.005)

    before_each_store(rendezvous_module, wait_for_rank_zero)


def form_groups_alone(rendezvous_module: ModuleType) -> None:
    """Gives the script's `init_process_group` a world of one, which the library replaces when the loop begins."""

    def alone(url: str, **options: object) -> Iterator[tuple[object, int, int]]:
        yield sys.modules["torch.distributed"].HashStore(), 0, 1

    rendezvous_module._rendezvous_handlers["env"] = alone


def before_each_use_of_the_group(action: Callable[[str, FrameType], None]) -> Callable[[], None]:
    """`action` gets the name of a function of torch.distributed, and its caller. Returns what ends the watch."""
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    get_group = c10d._get_default_group

    def watched() -> object:
        function, frame = "", sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in (c10d.__name__, "torch.distributed.c10d_logger"):
            function, frame = frame.f_code.co_name if frame.f_globals is vars(c10d) else function, frame.f_back
        action(function, frame)
        return get_group()

    vars(c10d)["_get_default_group"] = watched
    return lambda: vars(c10d).update(_get_default_group=get_group)


def count_groups() -> int:
    return len(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map)


def why_ddp_is_fixed(ddp: Any) -> str:
    """Why this DistributedDataParallel cannot move to another process group."""
    import inspect

    if "init_sync" not in inspect.signature(type(ddp).__init__).parameters:
        return "DDP needs a newer release of torch for that"
    if ddp._comm_hooks or ddp.logger._get_ddp_logging_data().strs_map.get("comm_hook"):
        return "its DDP has a communication hook"
    if ddp.static_graph or ddp.find_unused_parameters or ddp.mixed_precision or ddp._delay_all_reduce_params:
        return "its DDP has an option that adds collectives, such as find_unused_parameters"
    return ""


def move_ddp_to_default_group(ddp: Any) -> None:
    """Gives the same object a new reducer. `_update_process_group` would keep a bucket layout that newcomers lack."""
    import torch

    of_module = {name: vars(ddp)[name] for name in vars(torch.nn.Module())}  # such as the script's hooks
    options = {name: getattr(ddp, name) for name in ("broadcast_buffers", "gradient_as_bucket_view")}
    if not getattr(ddp, "bucket_bytes_cap_default", False):
        options["bucket_cap_mb"] = ddp.bucket_bytes_cap / (1 << 20)
    ddp._remove_autograd_hooks()
    type(ddp).__init__(ddp, ddp.module, init_sync=False, **options)
    vars(ddp).update(of_module)


def guard_ddp_forward(ddp: Any, guard: Callable[[Callable[..., object]], Callable[..., object]]) -> None:
    """Wraps the collective that DDP runs outside its communication hook, to broadcast buffers."""
    vars(ddp)["_sync_buffers"] = guard(functools.partial(type(ddp)._sync_buffers, ddp))


def version_of(tensor: Any) -> int:
    """It rises with each change in place, except a change through `.data`."""
    return 0 if tensor.is_inference() else int(tensor._version)


def local_shard(tensor: Any) -> tuple[list[int], Any]:
    """Where this rank's part of a DTensor begins, and that part."""
    (chunk,) = tensor.__create_chunk_list__()
    return list(chunk.offsets), tensor._local_tensor.detach()


def scaler_after_update(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a GradScaler after `update`, for a step whose gradients were finite."""
    steps = state["_growth_tracker"] + 1
    if steps < state["growth_interval"]:
        return {**state, "_growth_tracker": steps}
    return {**state, "_growth_tracker": 0, "scale": state["scale"] * state["growth_factor"]}


def with_batches(loader: Any, batches: object) -> Any:
    """A copy of a DataLoader that loads those batches of indices. A DataLoader refuses to have that changed."""
    other = copy.copy(loader)
    vars(other).update(batch_sampler=batches, _iterator=None, persistent_workers=False)
    return other


def init_default_group(store: Any, rank: int, world_size: int, gloo: Any, use_nccl: bool) -> None:
    """Waits for no peer: `gloo` has connected already, and NCCL connects at its first collective."""
    import torch.distributed as dist

    def create(store: Any, rank: int, size: int, timeout: Any) -> Any:
        """Later calls are for the script's own `new_group`."""
        return ready.pop() if ready else vars(dist)["ProcessGroupGloo"](store, rank, size, timeout)

    ready, excepthook = [gloo], sys.excepthook
    plugins = dist.Backend._plugins
    if READY_BACKEND.upper() not in plugins:
        dist.Backend.register_backend(READY_BACKEND, create, devices=["cpu"])
    plugins[READY_BACKEND.upper()] = plugins[READY_BACKEND.upper()]._replace(creator_fn=create)
    dist.init_process_group("nccl" if use_nccl else READY_BACKEND, store=store, rank=rank, world_size=world_size)
    sys.excepthook = excepthook  # each init wraps it once more, with that round's rank
    if not use_nccl:
        _ready_backends[dist.group.WORLD] = gloo


def destroy_default_group() -> None:
    import torch.distributed as dist

    _ready_backends.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def can_abort_nccl() -> bool:
    return hasattr(sys.modules["torch.distributed.distributed_c10d"], "_abort_process_group")


def _nccl_backends(groups: list[Any] | None) -> Iterator[Any]:
    """Of those groups, or else of all."""
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    for group in groups or list(c10d._world.pg_map)[::-1]:
        with contextlib.suppress(RuntimeError):  # it has none for GPUs
            backend = group._get_backend(sys.modules["torch"].device("cuda"))
            backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
            if isinstance(backend, getattr(c10d, "ProcessGroupNCCL", ())):
                yield backend


def hides_nccl_errors() -> bool:
    """Before torch 2.7, only the next collective shows that the watchdog has aborted a group."""
    return not all(hasattr(nccl, "get_error") for nccl in _nccl_backends(None))


def has_nccl_error() -> bool:
    """The watchdog notes an error or a timeout here before it aborts anything."""
    return any(hasattr(nccl, "get_error") and nccl.get_error().name != "SUCCESS" for nccl in _nccl_backends(None))


def nccl_collectives_started() -> int:
    """In the default group, where all ranks count the same."""
    world = sys.modules["torch.distributed"].group.WORLD
    return sum(nccl._get_sequence_number_for_group() for nccl in _nccl_backends([world])) if world else 0


def abort_collectives(groups: list[Any] | None = None) -> None:
    """Unlike `abort_nccl`, it leaves the groups registered, so that the script can still ask for its rank."""
    for nccl in _nccl_backends(groups):
        nccl.abort()


def abort_nccl() -> None:
    """Call it from a thread that is not blocked. Aborted collectives return wrong values without an error."""
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    if c10d.is_initialized():
        c10d._abort_process_group()
