"""Stores one archive on the claim. The other end is kubectl_elasticjob.submission.transfer."""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import time
import uuid
import zlib
from pathlib import Path

UNUSED_SECONDS = 600  # a newer archive may belong to a job that someone is about to create


def remove_unused(folder: Path, used: list[str]) -> None:
    for path in [*folder.glob("*.tar"), *folder.glob("*.partial")]:
        with contextlib.suppress(OSError):
            if path.name not in used and time.time() - path.stat().st_mtime > UNUSED_SECONDS:
                path.unlink()


def is_intact(path: Path) -> bool:
    digest = hashlib.sha256()
    try:
        os.utime(path)
        with path.open("rb") as file:
            while data := file.read(2**20):
                digest.update(data)
    except OSError:
        return False
    return digest.hexdigest() == path.stem


def receive(path: Path, size: int) -> None:
    partial, digest, stream = path.with_name(f"{uuid.uuid4().hex}.partial"), hashlib.sha256(), zlib.decompressobj()
    try:
        with partial.open("wb") as file:
            print("send", flush=True)
            # The sender has waited for that word, so nothing is left in stdin's buffer.
            while file.tell() < size and (compressed := os.read(sys.stdin.fileno(), 2**16)):
                data = stream.decompress(compressed)
                digest.update(data)
                file.write(data)
                print(len(data), flush=True)
            file.flush()
            os.fsync(file.fileno())
        if digest.hexdigest() != path.stem:
            raise OSError("the archive was damaged during the transfer")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def main() -> None:
    order = json.loads(sys.stdin.buffer.readline())
    path = Path(order["path"])
    try:
        with contextlib.suppress(FileExistsError):
            path.parent.mkdir()
            with contextlib.suppress(OSError):
                shutil.copymode(path.parent.parent, path.parent)  # other images run as other users
        remove_unused(path.parent, order["used"])
        if not is_intact(path):
            receive(path, order["size"])
        print("stored", flush=True)
    except (OSError, zlib.error) as error:
        print("error", error, flush=True)
        sys.stdin.buffer.read()  # a sender whose write fails would never read the reason


if __name__ == "__main__":
    main()
