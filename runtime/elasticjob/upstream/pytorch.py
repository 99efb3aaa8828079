"""All that depends on torch's private names, from 2.1 on.

Torch is imported late: training processes load this module before the script has set its environment.
"""

from __future__ import annotations

import _thread
import base64
import contextlib
import copy
import functools
import json
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

from elasticjob.protocol.messages import Assignment, Failure
from elasticjob.protocol.text import last_lines

STOCK_STATE_MODULE = "torch.distributed.elastic.rendezvous.dynamic_rendezvous"
STOCK_STATE_CLASS, STOCK_NODE_CLASS = "_RendezvousState", "_NodeDesc"
READY_BACKEND = "elasticjob"
_AGENT_PARTS = [
    *(
        f"agent.server.local_elastic_agent:LocalElasticAgent.{method}"
        for method in ("_invoke_run", "_rendezvous", "_initialize_workers", "_monitor_workers", "_shutdown")
    ),
    "agent.server.api:Worker",
    "multiprocessing.api:SubprocessHandler._popen",
    "multiprocessing.api:_terminate_process_handler",
    "rendezvous:rendezvous_handler_registry._registry",
]

_ready_backends: dict[object, Any] = {}  # a group of a registered backend cannot count collectives, but its gloo can
_abort_handlers: list[object] = []  # C holds only their addresses


def stock_state_key(run_id: str) -> str:
    return f"torch.rendezvous.{run_id}"


def etcd_state_key(run_id: str) -> str:
    return f"/torch/elastic/rendezvous/{run_id}"


def etcd_store_key(key: str) -> str:
    return f"/torch/elastic/store/{base64.b64encode(key.encode()).decode()}"


def stock_role_keys(run_id: str, stock_round: int, index: int) -> list[str]:
    """Where a stock agent writes its process count: first in newer releases, then in older ones."""
    prefix = f"{stock_state_key(run_id)}.{stock_round}/torchelastic/role_info"
    return [f"{prefix}/{index}", f"{prefix}{index}"]


def stock_node(address: str, pid: int, local_id: int) -> object:
    from torch.distributed.elastic.rendezvous.dynamic_rendezvous import _NodeDesc

    return _NodeDesc(address, pid, local_id)


def stock_state(fields: dict[str, object]) -> object:
    from torch.distributed.elastic.rendezvous.dynamic_rendezvous import _RendezvousState

    state = _RendezvousState()
    vars(state).update(fields)
    return state


def count_processes(nproc_per_node: str) -> int:
    from torch.distributed.run import determine_local_world_size

    return int(determine_local_world_size(nproc_per_node))


def launch_program(command: list[str]) -> None:
    """As `torchrun --no-python` would, except that no word of the command is taken for a flag or a macro."""
    from torch.distributed import run
    from torch.distributed.elastic.utils.api import macros

    arguments = run.parse_args(["--no-python", "program"])
    arguments.training_script, *arguments.training_script_args = command
    macros.substitute = lambda args, local_rank: args  # type: ignore[method-assign]
    run.run(arguments)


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


def missing_parts() -> list[str]:
    """The private names that `install_handler` and `TorchAgent` need, and this release of torch lacks."""
    import pkgutil

    def is_there(part: str) -> bool:
        try:
            pkgutil.resolve_name(f"torch.distributed.elastic.{part}")
        except (ImportError, AttributeError):
            return False
        return True

    return [part.partition(":")[2] for part in _AGENT_PARTS if not is_there(part)]


def install_handler(handler: Any, run: Callable[[TorchAgent], None], on_signal: Callable[[int, object], None]) -> None:
    """Makes the next launch use `handler`, and `run` in place of the agent's polling loop."""
    from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
    from torch.distributed.elastic.multiprocessing import api as processes
    from torch.distributed.elastic.rendezvous import rendezvous_handler_registry

    def invoke_run(agent: Any, role: str = "") -> Any:
        wrapped = TorchAgent(agent)
        run(wrapped)
        return wrapped.result

    rendezvous_handler_registry._registry[handler.get_backend()] = lambda parameters: handler
    LocalElasticAgent._invoke_run = invoke_run  # type: ignore[method-assign, assignment]
    # Torch installs this handler whenever it starts processes. Its own raises, which would interrupt a stop.
    processes._terminate_process_handler = on_signal  # type: ignore[assignment]
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)


class TorchAgent:
    """Starts and stops a pod's processes through torch's own elastic agent."""

    def __init__(self, agent: Any) -> None:
        self._agent = agent
        self._group = agent._worker_group
        self.failures: list[Failure] = []
        self.result: Any = None
        self.processes: int = self._group.spec.local_world_size

    def command(self) -> list[str] | None:
        spec = self._group.spec
        return [spec.entrypoint, *map(str, spec.args)] if isinstance(spec.entrypoint, str) else None

    def environment(self) -> dict[str, str]:
        """What a process will get, as far as that is the same in every round."""
        spec = self._group.spec
        constant = {"LOCAL_WORLD_SIZE": spec.local_world_size, "ROLE_NAME": spec.role}
        constant |= {"TORCHELASTIC_RUN_ID": spec.rdzv_handler.get_run_id()}
        return {**os.environ, **{name: str(value) for name, value in constant.items()}}

    def start(self, assignment: Assignment, spawn: Callable[..., object]) -> None:
        from torch.distributed.elastic.multiprocessing import api as processes

        def popen(handler: Any, args: tuple[str, ...], env: dict[str, str]) -> object:
            return spawn(args, env, handler._stdout, handler._stderr)

        vars(processes)["SubprocessHandler"]._popen = popen
        # The stock version exchanges ranks through a store, and blocks if a member is lost meanwhile.
        self._agent._rendezvous = lambda group: self._assign(assignment)
        self.result, self.failures = None, []
        self._agent._initialize_workers(self._group)

    def _assign(self, assignment: Assignment) -> None:
        from torch.distributed.elastic.agent.server.api import Worker

        group, size = self._group, assignment.world_size
        ranks = range(assignment.first_rank, assignment.first_rank + group.spec.local_world_size)
        group.workers = [
            Worker(local, rank, rank - assignment.role_offset, size, assignment.role_size or size)
            for local, rank in enumerate(ranks)
        ]
        group.group_rank, group.group_world_size = assignment.index, assignment.pods
        # Older releases read the master from the store, and newer ones from the group.
        address, port = assignment.master_address, assignment.master_port
        group.store = {"MASTER_ADDR": address.encode(), "MASTER_PORT": str(port).encode()}
        if hasattr(group, "master_addr"):
            group.master_addr, group.master_port = address, port
        # Makes TORCHELASTIC_RESTART_COUNT the number of earlier rounds, the same in every pod.
        self._agent._remaining_restarts = group.spec.max_restarts - max(0, assignment.round - 1)

    def has_succeeded(self) -> bool:
        self._poll()
        return self.result is not None and not self.result.is_failed()

    def _poll(self) -> None:
        if self.result is not None:
            return
        result = self._agent._monitor_workers(self._group)
        if result.state.name != "HEALTHY":
            self.result = result
            for rank, failure in result.failures.items():
                message = failure.message
                text = message["extraInfo"]["py_callstack"] if isinstance(message, dict) else message
                self.failures.append(Failure(rank, failure.exitcode or 1, last_lines(text), time.monotonic()))

    def stop(self, stop_signal: signal.Signals, grace_seconds: float) -> None:
        self._agent._pcontext.close(stop_signal, grace_seconds)  # the agent itself would allow 30 s, whatever is set
        self._agent._shutdown()
