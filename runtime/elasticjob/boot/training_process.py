"""Prepares a process that an agent has started, just before its script runs."""

from __future__ import annotations

import os

from elasticjob.hooks.imports import STORES_MODULE, after_import
from elasticjob.probe import safety
from elasticjob.probe.reporter import Probe
from elasticjob.probe.step_counter import counter
from elasticjob.protocol import channel
from elasticjob.safeguards import ignored_checkpoints
from elasticjob.upstream import pytorch


def prepare(descriptor: int) -> Probe:
    if channel.JOINS_IN_PLACE_VARIABLE in os.environ:
        after_import(STORES_MODULE, pytorch.form_groups_alone)
    if folder := os.environ.pop(channel.TEMPORARY_VARIABLE, None):
        counter.folder = folder
        # For the sockets of data loaders. A process that a signal ends would leave its own folder behind.
        after_import("multiprocessing.process", lambda module: module.current_process()._config.update(tempdir=folder))
    safety.is_off = os.environ.get("ELASTICJOB_WATCH") == "0"
    find_start = ignored_checkpoints.watch({} if safety.is_off else os.environ)
    return Probe(descriptor, os.environ.get("ELASTICJOB_STRATEGY") == "Auto", find_start)
