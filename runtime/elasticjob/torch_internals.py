"""All that depends on torch's private names, from 2.1 on.

Torch is imported late: training processes load this module before the script has set its environment.
"""

from __future__ import annotations

import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from elasticjob.protocol import Failure, Seat
from elasticjob.text import last_lines

STOCK_STATE_MODULE = "torch.distributed.elastic.rendezvous.dynamic_rendezvous"
STOCK_STATE_CLASS, STOCK_NODE_CLASS = "_RendezvousState", "_NodeDesc"


def stock_state_key(run_id: str) -> str:
    return f"torch.rendezvous.{run_id}"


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


def collectives_started() -> int:
    """Over all of this process's groups."""
    try:
        groups = list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map)
        return sum(group._get_sequence_number_for_group() for group in groups)
    except (KeyError, AttributeError, RuntimeError):  # not imported yet, or a backend that does not count
        return 0


def has_built_a_graph() -> bool | None:
    """Whether the calling thread ever ran a forward pass with gradients. None if that cannot be known."""
    nodes_made = getattr(sys.modules.get("torch.autograd"), "_get_sequence_nr", None)
    return None if nodes_made is None else bool(nodes_made())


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
    # Torch installs this at each start of the processes. Its own raises, which would cut a stop short.
    processes._terminate_process_handler = on_signal  # type: ignore[assignment]
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)


class TorchAgent:
    """Starts and stops a pod's processes through torch's own elastic agent."""

    def __init__(self, agent: Any) -> None:
        self._agent = agent
        self._group = agent._worker_group
        self._failures: list[Failure | None] = []
        self.result: Any = None

    def start(self, seat: Seat, spawn: Callable[..., subprocess.Popen[bytes]]) -> None:
        from torch.distributed.elastic.multiprocessing import api as processes

        def popen(handler: Any, args: tuple[str, ...], env: dict[str, str]) -> subprocess.Popen[bytes]:
            return spawn(args, env, handler._stdout, handler._stderr)

        vars(processes)["SubprocessHandler"]._popen = popen
        # The stock version exchanges ranks through a store, and blocks if a member is lost meanwhile.
        self._agent._rendezvous = lambda group: self._take(seat)
        self.result, self._failures = None, []
        self._agent._initialize_workers(self._group)

    def _take(self, seat: Seat) -> None:
        from torch.distributed.elastic.agent.server.api import Worker

        group, size = self._group, seat.world_size
        ranks = range(seat.first_rank, seat.first_rank + group.spec.local_world_size)
        group.workers = [Worker(local, rank, rank, size, size) for local, rank in enumerate(ranks)]
        group.group_rank, group.group_world_size = seat.index, seat.pods
        # Older releases read the master from the store, and newer ones from the group.
        group.store = {"MASTER_ADDR": seat.master_address.encode(), "MASTER_PORT": str(seat.master_port).encode()}
        if hasattr(group, "master_addr"):
            group.master_addr, group.master_port = seat.master_address, seat.master_port
        # Makes TORCHELASTIC_RESTART_COUNT the number of earlier rounds, the same in every pod.
        self._agent._remaining_restarts = group.spec.max_restarts - (seat.round - 1)

    def has_succeeded(self) -> bool:
        self._poll()
        return self.result is not None and not self.result.is_failed()

    def failures(self) -> list[Failure | None]:
        return self._failures

    def _poll(self) -> None:
        if self.result is not None:
            return
        result = self._agent._monitor_workers(self._group)
        if result.state.name != "HEALTHY":
            self.result = result
            for rank, failure in result.failures.items():
                message = failure.message
                text = message["extraInfo"]["py_callstack"] if isinstance(message, dict) else message
                self._failures.append(Failure(rank, failure.exitcode or 1, last_lines(text), time.monotonic()))

    def stop(self, stop_signal: signal.Signals, grace_seconds: float) -> None:
        self._agent._pcontext.close(stop_signal, grace_seconds)  # the agent itself would allow 30 s, whatever is set
        self._agent._shutdown()
