"""Sends the copies of some pods' logs. The other end is kubectl_elasticjob.cluster.stored_logs."""

import base64
import json
import re
import select
import sys
import zlib
from pathlib import Path

FILE_NAME = re.compile(r"(.+-(\d+))\.(\d+)\.log")
ROUND_LINE = b"elasticjob: round "  # gives the rank of the lines after it
WAIT_SECONDS = 60


def send(**message: object) -> None:
    print(json.dumps(message), flush=True)


def send_pod(pod: str, files: dict[int, Path], tail: int) -> None:
    """The newest file comes first, so that a tail can be counted."""
    for number, path in sorted(files.items(), reverse=True):
        try:
            lines = path.read_bytes().split(b"\n")[:-1]
        except FileNotFoundError:  # a pod has just made room
            return
        if tail >= 0:
            cut = max(0, len(lines) - tail)
            lines, tail = [line for line in lines[:cut] if ROUND_LINE in line] + lines[cut:], max(0, tail - len(lines))
        send(pod=pod, number=number, data=base64.b64encode(zlib.compress(b"\n".join(lines), 1)).decode())


def main() -> None:
    order = json.loads(sys.stdin.buffer.readline())
    folder, indexes = Path(order["folder"]), set(order["indexes"])
    pods: dict[str, dict[int, Path]] = {}
    try:
        for path in folder.iterdir() if folder.exists() else ():
            if (match := FILE_NAME.fullmatch(path.name)) and int(match[2]) in indexes:
                pods.setdefault(match[1], {})[int(match[3])] = path
        denied = []
        for pod, files in pods.items():
            try:
                send_pod(pod, files, order["tail"])
            except PermissionError:  # its group runs as another user
                denied.append(pod)
        send(denied=denied)
    except OSError as error:
        send(error=str(error))
    select.select([sys.stdin], [], [], WAIT_SECONDS)  # a runtime may drop the last output of a command that has ended


if __name__ == "__main__":
    main()
