"""Finds the values that a pod has from Secrets, and decides which of them are worth masking."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote, unquote

from elasticjob.protocol.settings import SECRET_PREFIX, TOKEN_VARIABLE

_SECRET_BYTES = 1 << 20  # Kubernetes allows no more
_SHORTEST, _SHORTEST_CREDENTIAL = 8, 4  # masking `1` or `INFO` would make a log unreadable
_CREDENTIAL = r"(?:pass(?:word|wd|phrase)?|pwd|secret|token|key|pin|auth)"
_CREDENTIAL_NAME = re.compile(rf"{_CREDENTIAL}$", re.IGNORECASE)
_SETTING = re.compile(r"(?i)true|false|none|null|auto|b?float\d+|\d*\.\d+(e-?\d+)?|\d+e-?\d+")
# A script takes these out of a file of settings or a URL, and may print them alone.
_PARTS = (
    re.compile(rf"""(?i){_CREDENTIAL}["']?(?:\s*[:=]\s*|[ \t]+)["']?([^\s"',;&]{{{_SHORTEST},}})"""),
    re.compile(r"://[^\s/:@]*:([^\s/]+)@"),
    re.compile(r"(?:\\n|\b)((?=[A-Za-z+/_-]{0,64}\d)[\w+/-]{24,}=*)", re.ASCII),
)


def in_variables(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Names and values. The operator repeats each such variable under a prefix."""
    for name, value in environ.items():
        if name.startswith(SECRET_PREFIX):
            yield name[len(SECRET_PREFIX) :].partition("_")[2], value
        elif name == TOKEN_VARIABLE:
            yield name, value


def in_files(mount: str) -> Iterator[tuple[str, str]]:
    paths = [Path(mount)]
    for folder, inner, names in os.walk(mount):
        inner[:] = [name for name in inner if not os.path.ismount(Path(folder, name))]  # it may be a data set
        paths += [Path(folder, name) for name in names]
    for path in paths:
        with contextlib.suppress(OSError):
            if path.is_file() and path.stat().st_size <= _SECRET_BYTES:
                yield path.name, os.fsdecode(path.read_bytes())


def spellings(name: str, value: str, public: Sequence[str]) -> set[str]:
    """The texts that give the value away. None spans lines, since a log may put a rank or a time between them."""
    shortest = _SHORTEST_CREDENTIAL if _CREDENTIAL_NAME.search(name) and "\n" not in value.strip() else _SHORTEST
    texts = {line.strip() for line in value.splitlines() if len(line.strip()) >= shortest}
    parts = {part for pattern in _PARTS for part in pattern.findall(value)}
    texts |= {text for part in parts for text in (part, unquote(part)) if len(text) >= _SHORTEST_CREDENTIAL}
    # To mask a part of the job's own name would hide nothing, and would show what the Secret holds.
    texts = {text for text in texts if not _SETTING.fullmatch(text) and not any(text in known for known in public)}
    escaped = ((json.dumps(text)[1:-1], repr(text)[1:-1], quote(os.fsencode(text), safe="")) for text in texts)
    return texts.union(*escaped)
