"""Messages as lines of JSON, checked against their types and bounded on the way in."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import json
import typing
from typing import Any

from elasticjob.text import printable, shorten

MAX_HELLO_BYTES = 1024
MAX_AGENT_BYTES = 1 << 20
MAX_OPERATOR_BYTES = 16 << 20
MAX_TEXT_BYTES = 4096
_MAX_INTEGER = 2**31 - 1
_MAX_FLOAT = 1e11


class ProtocolError(ValueError):
    pass


def digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def encode(message: object) -> bytes:
    return json.dumps({type(message).__name__: message}, default=vars, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes, *expected: type) -> Any:
    """The message on a line, which must be of one of the expected types."""
    try:
        document = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ProtocolError("a message must be one line of JSON") from error
    for kind in expected:
        if isinstance(document, dict) and kind.__name__ in document:
            return _build(kind, document[kind.__name__], kind.__name__)
    raise ProtocolError("expected " + " or ".join(kind.__name__ for kind in expected))


_field_types = functools.cache(typing.get_type_hints)


def _build(kind: Any, value: Any, where: str) -> Any:
    if kind is str and isinstance(value, str):
        return printable(shorten(value, MAX_TEXT_BYTES))
    if kind is bool and isinstance(value, bool):
        return value
    if kind is int and type(value) is int and abs(value) <= _MAX_INTEGER:
        return value
    if kind is float and type(value) in (int, float) and abs(value) <= _MAX_FLOAT:
        return float(value)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Union:
        return None if value is None else _build(arguments[0], value, where)
    if origin is list and isinstance(value, list):
        return [_build(arguments[0], item, where) for item in value]
    if origin is dict and isinstance(value, dict):
        return {_build(str, key, where): _build(arguments[1], item, where) for key, item in value.items()}
    if isinstance(kind, enum.EnumMeta) and value in list(kind):
        return kind(value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        types = _field_types(kind)
        fields = {name: _build(types[name], value[name], f"{where}.{name}") for name in types if name in value}
        try:
            return kind(**fields)
        except TypeError as error:
            raise ProtocolError(f"{where} lacks a field") from error
    raise ProtocolError(f"{where} has the wrong type or size")
