"""Writes each rank's shards into a checkpoint. The ranks talk in JSON, so a peer cannot make this one run code."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from elasticjob.checkpoint_folder import Fingerprints, cause_of, fingerprint
from elasticjob.training.group.process_group import ProcessGroup
from elasticjob.upstream import distributed_checkpoint as shards


def _send(group: ProcessGroup, value: object, rank: int) -> None:
    data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    group.send(torch.tensor([len(data)], device="cpu"), rank)
    group.send(data, rank)


def _receive(group: ProcessGroup, rank: int) -> Any:
    group.receive(size := torch.tensor([0], device="cpu"), rank)
    group.receive(torch.frombuffer(data := bytearray(int(size)), dtype=torch.uint8), rank)
    return json.loads(data)


def _ask_rank_0(group: ProcessGroup, own: object, decide: Callable[[list[Any]], Sequence[object]]) -> Any:
    """`decide` gets what each rank has said, and returns each one's answer. It must not raise."""
    if group.rank:
        _send(group, own, 0)
        answer = _receive(group, 0)
    else:
        said = {0: own}
        for rank in range(1, group.world_size):
            with contextlib.suppress(RuntimeError):  # the ranks that are left still wait for an answer
                said[rank] = _receive(group, rank)
        answers = decide([*said.values()]) if len(said) == group.world_size else [None] * group.world_size
        for rank in [*said][1:]:
            with contextlib.suppress(RuntimeError):
                _send(group, answers[rank], rank)
        answer = answers[0]
    if answer is None:
        raise OSError(None, "a rank was lost during the save")
    return answer


def _share_out(held: list[list[str]]) -> list[list[str]]:
    """Where several ranks hold a shard, the one with the fewest so far writes it."""
    holders: dict[str, list[int]] = {}
    for rank, names in enumerate(held):
        for name in names:
            holders.setdefault(name, []).append(rank)
    chosen: list[list[str]] = [[] for _ in held]
    for name, ranks in holders.items():
        min((chosen[rank] for rank in ranks), key=len).append(name)
    return chosen


def write_shards(writer: shards.ShardWriter, checkpoint: Path, group: ProcessGroup) -> Fingerprints:
    """Call it on every rank, with a group that only saves use. Rank 0 gets the fingerprints of all the files."""
    chosen, files = _ask_rank_0(group, writer.held(), _share_out), Fingerprints()
    try:
        records = writer.write(group.rank, chosen)
        own = {"records": records, "files": fingerprint(checkpoint, shards.files_of(checkpoint, group.rank))}
    except Exception as error:  # the other ranks wait for this one
        own = {"problem": cause_of(error)}

    def finish(reports: list[Any]) -> list[str]:
        problem = next((report["problem"] for report in reports if "problem" in report), "")
        try:
            if not problem:
                writer.write_metadata([record for report in reports for record in report["records"]])
                files.update(entry for report in reports for entry in report["files"].items())
                files.update(fingerprint(checkpoint, [shards.metadata_of(checkpoint)]))
        except Exception as error:
            problem = cause_of(error)
        return [problem] * len(reports)

    if problem := _ask_rank_0(group, own, finish):
        raise OSError(None, problem)
    return files
