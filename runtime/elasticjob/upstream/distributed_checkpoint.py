"""torch.distributed.checkpoint, which writes sharded tensors. It is slow to import, so it is imported late."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from elasticjob.checkpoint_folder import CheckpointError
from elasticjob.upstream.pytorch import LIBRARY

SUBFOLDER = "shards"
_METADATA_TYPES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _MetadataUnpickler(pickle.Unpickler):
    """torch's own reader would run whatever the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):  # how some releases of Python 3.11 store an enum's member
            return lambda kind, member: kind.__members__[member]
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _METADATA_TYPES.get(module, ()):
            raise CheckpointError(f"the shards' metadata is refused, because {module}.{name} in it could run code")
        return super().find_class(module, name)


def begin_write(checkpoint: Path, tensors: Mapping[str, torch.Tensor], group: Any) -> Any:
    """Copies this rank's shards, and returns the future of their writing. Only saves may use `group`."""
    import torch.distributed.checkpoint as dcp

    return vars(dcp)["async_save"](dict(tensors), checkpoint_id=checkpoint / SUBFOLDER, process_group=group)


def files_of(checkpoint: Path, rank: int) -> list[Path]:
    folder = checkpoint / SUBFOLDER
    return [*folder.glob(f"__{rank}_*"), *([folder / ".metadata"] if rank == 0 else [])]


def read(checkpoint: Path, tensors: dict[str, torch.Tensor]) -> None:
    """Each rank reads the parts that it now holds, whichever ranks wrote them."""
    import torch.distributed.checkpoint as dcp

    with (checkpoint / SUBFOLDER / ".metadata").open("rb") as file:
        metadata = _MetadataUnpickler(file).load()
    reader = vars(dcp)["FileSystemReader"](checkpoint / SUBFOLDER)
    LIBRARY.require(["read_metadata"], reader)  # or it would unpickle the file by itself
    reader.read_metadata = lambda: metadata
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is .*single process")
        vars(dcp)["load"](tensors, storage_reader=reader, no_dist=True)
