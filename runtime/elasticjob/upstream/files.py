"""The formats of torch.save and safetensors, as far as they show that a file was cut short."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path

_ZIP = b"PK\x03\x04"
_OF_TORCH = (".pt", ".pth", ".bin", ".ckpt")


def is_whole_file(path: Path) -> bool:
    """A file of another format counts as whole."""
    try:
        with path.open("rb") as file:
            size, start = path.stat().st_size, file.read(8)
            if path.suffix != ".safetensors":
                is_zip = _ZIP.startswith(start[:4]) and (size > 0 or path.suffix in _OF_TORCH)
                return zipfile.is_zipfile(file) if is_zip else True
            length = int.from_bytes(start, "little")
            header = json.loads(file.read(min(length, size)))
    except (FileNotFoundError, ValueError):
        return False
    ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
    return bool(size == 8 + length + max(ends, default=0))
