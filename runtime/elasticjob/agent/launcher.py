"""Takes over the rendezvous settings of torch's launcher, whatever flags it was given."""

from __future__ import annotations

import functools
import os
from typing import Any

from elasticjob import torch_internals
from elasticjob.agent import network
from elasticjob.agent.handler import BACKEND, ManagedHandler
from elasticjob.settings import MAX_PODS, STOCK_HANDLER_OPTIONS, STORE_PORT, WorkerSettings


def take_over(launcher_module: Any) -> None:
    launch_agent = launcher_module.launch_agent

    @functools.wraps(launch_agent)
    def launch_in_job(config: Any, *args: Any, **kwargs: Any) -> Any:
        settings = WorkerSettings.read(os.environ)
        with network.claim_pod(settings.pod, settings.run_id):
            _configure(config, settings)
            if settings.backend == "Managed":
                join_timeout = float(config.rdzv_configs["join_timeout"])
                handler = ManagedHandler(settings, config.nproc_per_node, join_timeout)
                config.rdzv_backend = BACKEND
                torch_internals.install_handler(handler, handler.run, handler.on_signal)
            return launch_agent(config, *args, **kwargs)

    launcher_module.launch_agent = launch_in_job


def _configure(config: Any, settings: WorkerSettings) -> None:
    config.rdzv_backend = "c10d"
    config.rdzv_endpoint = f"{settings.coordinator_host}:{STORE_PORT}"
    config.run_id = settings.run_id
    config.local_addr = settings.address
    config.min_nodes, config.max_nodes = 1, MAX_PODS + 1  # the real bounds can change, so the coordinator keeps them
    patience = {key: value for key, value in config.rdzv_configs.items() if key in ("join_timeout", "read_timeout")}
    config.rdzv_configs = {**STOCK_HANDLER_OPTIONS, **patience}
    if settings.nproc:
        config.nproc_per_node = torch_internals.count_processes(settings.nproc)
    if interface := network.interface_for_gloo(settings.address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
